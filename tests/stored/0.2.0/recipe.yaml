model: tiny
data: log.jsonl
output: run
eval_data: 0.5
batch_size: 4
lora: {r: 1, target_modules: [q_proj]}
trainer: {learning_rate: 0.01, adam_epsilon: 0.001, max_steps: 2, save_steps: 1}
