# Two CPU processes, to try a distributed run without GPUs. Accelerate starts several processes only for MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
