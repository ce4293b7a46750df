# accelerate launch --config_file accelerate.yaml --num_processes 8 -m gemma4_ft train RECIPE [parallel=fsdp2]
# The recipe sets precision and sharding, so these settings serve DDP and FSDP2 alike.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
