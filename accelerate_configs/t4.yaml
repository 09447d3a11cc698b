# One T4 or V100, which have no bf16. For two, add --multi_gpu --num_processes 2.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: fp16
num_processes: 1
