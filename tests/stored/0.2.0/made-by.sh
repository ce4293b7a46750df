# Run in this folder with gemma4-ft 0.2.0. log.jsonl has what later releases treat otherwise:
# a record for each request, and text beside calls.
set -e
gemma4-ft train recipe.yaml
rm -rf run/checkpoint-2 run/report.html run/.lock run/*/README.md
