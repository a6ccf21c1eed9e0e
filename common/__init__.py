"""What the scripts share. It moves bytes and knows no method: nothing here can change a sample or a gradient."""


class UserError(Exception):
    """A fault in the settings, the data or the surroundings, which the user can mend. Shown without a traceback."""
