# One GPU, in bf16 if it has that, and otherwise in fp16.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
