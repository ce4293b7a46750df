# Teach the built-in model three harbour tools. It needs no network and no GPU.
model: tiny
data:
  - path: data/tools.jsonl
    format: {tools: data/harbour-tools.json} # declarations for records that have none
eval_data: 0.1
output: runs/demo
show_sample: true
lora: {r: 32, alpha: 32}
trainer: {learning_rate: 2.0e-3, max_steps: 300}
