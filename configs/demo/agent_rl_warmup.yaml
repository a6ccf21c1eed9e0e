# For sft.py: imitation of a careless demonstrator, as the start of the agent demo.
# Made by: python -m configs.demo.make_agent_rl_inputs runs/demo-agent-rl 0
model: runs/demo-agent-rl/untrained
data: runs/demo-agent-rl/demonstrations.jsonl
output_dir: runs/demo-agent-rl/warmup

loss_flags: false
max_length: 1024
batch_size: 48
micro_batch_size: 48
max_steps: 250
lr: 3.0e-3
save_optimizer: false
log_every: 50
