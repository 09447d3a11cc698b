# One GPU with bf16: A100, H100, L4, RTX 30 and later.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: bf16
num_processes: 1
