# gemma4-ft recipe, format 1
model: tiny
data:
- path: log.jsonl
  weight: 1.0
  format: {}
  where: []
  map: {}
eval_data: 0.5
eval_group: null
media_root: null
fetch_media: false
output: run
batch_size: 4
precision: auto
quantize: null
parallel: ddp
compile: null
skip_invalid: false
show_sample: false
lora:
  r: 1
  alpha: 32.0
  dropout: 0.0
  experts: false
  towers: []
  start_from: null
  target_modules:
  - q_proj
format:
  thinking: auto
  empty_thought: auto
  preserve_thinking: false
  train_on:
  - thought
  - answer
  - call
  last_turn_only: false
  system: null
  tools: null
  results: keep
  call_text: keep
  control_text: error
  max_length: null
  overlong: error
  template: checkpoint
  image_tokens: null
  transcribe: null
  translate: null
memory:
  limit: null
  token_budget: null
  recompute_layers: null
trainer:
  learning_rate: 0.01
  adam_epsilon: 0.001
  max_steps: 2
  save_steps: 1
