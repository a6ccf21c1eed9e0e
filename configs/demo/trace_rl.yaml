# TraceRL on sorting digits, sized for two CPU cores.
# Made by: python -m configs.demo.make_trace_rl_inputs runs/demo-trace-rl 0 && torchrun -m trace_rl --config demo/trace_rl_warmup
model: runs/demo-trace-rl/warmup/model
data: runs/demo-trace-rl/train.jsonl
eval_data: runs/demo-trace-rl/test.jsonl
prompt_template: runs/demo-trace-rl/prompt.txt
output_dir: runs/demo-trace-rl/trace

max_new_tokens: 12
batch_size: 16
group_size: 8
update_size: 64
micro_batch_size: 64
max_steps: 60
lr: 1.0e-4

eval_every: 30
eval_samples: 1
logged_tasks: 1
save_every: 0
log_every: 15
