# Questions about pictures. Image paths are relative to the data file.
extends: e2b
data: data/buoys.jsonl
output: runs/image-qa
format: {image_tokens: 280} # 70 is quicker, and 560 or 1120 reads small print. Serve with the same value.
