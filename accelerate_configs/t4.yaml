# One GPU in fp16, which is also the default on a card without bf16, such as a T4. For two, add --multi_gpu --num_processes 2.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: fp16
num_processes: 1
