"""What the names in a trace mean. Each pattern is searched for in an event's name."""

# Device work. A bare "all_reduce" or "gather" would also catch fused and indexing kernels.
COMM_KERNEL = (
    r"(?i)(^|[\s:])(nccl|rccl|msccl|nvshmem|oneccl|hccl)|multimem_all_(reduce|gather)|(one|two)_shot_all_reduce"
    r"|deep_ep::(intranode|internode)|cross_device_reduce_|trtllm_allreduce_fusion"
)
COPY_KERNEL = r"^(__amd_rocclr_copyBuffer|MEMORY_COPY_)"
PACK_KERNEL = r"_pre_bucket_"
MATMUL_KERNEL = r"(?i)gemm|nvjet|cutlass|^Cijk_|_mm_"
PAGEABLE_READ = r"DtoH.*Pageable"

# The host spans around a collective, outermost first.
FUNCTIONAL_CALL = r"^_?c10d_functional::(?!wait_tensor|_wrap)"
C10D_CALL = r"^c10d::"
COMMS_RECORD = r"^record_param_comms$"
BACKEND_CALL = r"^(nccl|rccl|xccl|ucc|mpi|gloo):"
SYMMETRIC_CALL = r"^symm_mem::"
WAIT_TENSOR = r"^_?c10d_functional::wait_tensor"
BATCHED_CALL = r"^\w+:coalesced$"
CPU_BACKEND = r"^(gloo|mpi|ucc):"

COPY_IN = r"^(fsdp::(all_gather_copy_in|chunk_cat)|bucketing::|torch.*reducer::(mul_out|copy_)$)"
COPY_OUT = r"^(fsdp::split_with_sizes_copy|FSDP::all_gather_copy_out|torch.*reducer::copy_bucket_to_grad)"

FSDP2_LABEL = r"^FSDP::"
FSDP2_ISSUE = r"^FSDP::(all_gather|post_backward_reduce)( |$)"
FSDP2_GATHER_WAIT = r"^FSDP::all_gather_copy_out"
FSDP2_REDUCE_WAIT = r"^FSDP::(post_backward_rs_wait|post_backward_reduce|root_post_backward_callback)"
FSDP2_KERNEL = r"chunk_cat_cuda_kernel|split_with_sizes_copy_out"
FSDP1_ISSUE = r"^FullyShardedDataParallel\.(?!forward$)"
FSDP1_LABEL = r"^FullyShardedDataParallel\."
DDP_LABEL = r"^(DistributedDataParallel\.forward|torch.*(distributed|ddp).*reducer::)"
DDP_FORWARD = r"^DistributedDataParallel\.forward"
GRADIENT_HOOK = r"^autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
ROUTER = r"(?i)^aten::(topk|histc|_grouped_mm|_scaled_grouped_mm)$|deep_ep|(\b|_)moe(\b|_)|gatherTopK|expert"
EMBEDDING_TABLES = r"(?i)embedding_?bag|split_embedding|All2All_Pooled"
TRAINERS = {"torchtitan": r"^Optimizer\.step#Optimizers\w*Container", "Lightning": r"^\[pl\]"}

STEP = r"^ProfilerStep#\d{1,15}$"
OPTIMIZER = r"^Optimizer\.step#"
BACKWARD = r"^(autograd::engine::evaluate_function|CompiledFunctionBackward$)"
BACKWARD_END = r"^(FSDP::root_post_backward_callback|torch.*reducer::copy_bucket_to_grad)"
# Where autograd does not run, the ops and kernels of a backward pass still have telling names.
BACKWARD_OP = r"^(aten::|triton_|cpp_fused|[\w.]+::)\w*_backward"
BACKWARD_KERNEL = r"(?i)backward|bwd|bprop|[dw]grad"
SEED_GRADIENT = r"^aten::ones_like$"
CLIPPING = r"^aten::(_foreach_norm|linalg_vector_norm)$"
UPDATE_KERNEL = r"LpNormFunctor|Fused(Adam|Sgd)"
# torch.distributed.pipelining's actions, with their micro-batch.
PIPELINE_ACTION = r"^(?:PP:\d+(?:F|B|I|W|FULL_FORWARD_BACKWARD)|Forward |Backward )(\d{1,6})$"
FORWARD = (
    r"^(CompiledFunction$|aten::(linear|matmul|mm|addmm|conv\dd|embedding)$|FSDP::(root_)?pre_forward"
    r"|\w+DataParallel\.forward)"
)

COMPILED_GRAPH = r"^## Call CompiledFxGraph"
COMPILED_FUNCTION = r"^CompiledFunction(Backward)?$"
COMPILED_FRAME = r"^Torch-Compiled Region"
COMPILING = r"\(dynamo_timed\)$|^_compile\.compile_inner|^entire_frame_compile"
DATA_LOADING = r"(?i:^enumerate\(DataLoader\)|^\W*data[_ ]?load(er|ing)?\W*$)"
GC = r"^Python GC$"

LAUNCH = r"^(cuda|cu|hip)\w*Launch(Cooperative)?Kernel"
GRAPH_LAUNCH = r"^(cuda|cu|hip)GraphLaunch"
STREAM_WAIT = r"^(cuda|cu|hip)StreamWaitEvent"
HOST_SYNC = r"^(cuda|cu|hip)((Stream|Device|Event|Ctx)Synchronize|Memcpy(WithStream|DtoH|HtoD)?(_v\d+)?$)"
ALLOCATOR = r"^((cuda|hip)(Malloc|Free)(_v\d+)?|(cu|hip)Mem(Map|Unmap|Create|Release))$"
