# Run in this folder, with data.jsonl and tools.json in place.
set -e
for kind in tokens tree; do
    gemma4-ft convert data.jsonl --model tiny --tools tools.json --system "Be brief." --to $kind -o $kind
done
gemma4-ft train e2b model=tiny data=data.jsonl format.tools=tools.json "format.system=Be brief." output=run \
    eval_data=0.25 batch_size=3 lora.r=1 "lora.target_modules=[q_proj]" \
    trainer.learning_rate=0.01 trainer.adam_epsilon=0.001 trainer.max_steps=2 trainer.save_steps=1
rm -rf run/checkpoint-2 run/report.html run/.lock run/*/README.md
