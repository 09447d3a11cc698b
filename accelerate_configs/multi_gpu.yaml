# Several GPUs, in bf16 if they have that, and otherwise in fp16. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
