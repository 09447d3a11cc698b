# Two CPU processes, to try a distributed run without GPUs. Accelerate starts several processes only for MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
# The launcher drops use_cpu for several processes, so this hides any GPU from them. It wants an id for each.
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
