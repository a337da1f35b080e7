"""The MoE flags of published recipes: all that bears on routing, dispatch, experts and graphs.

They are from the launch scripts under best_practice/ in Megatron-MoE-ModelZoo (commit e865051), and
from the recipes of Megatron-Bridge (commit 067f987), whose config fields are written here as flags.
"""

FUSED = "--moe-grouped-gemm --moe-permute-fusion --moe-router-fusion"
DEEPEP = "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep"
HYBRIDEP = "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep"
FP8 = "--fp8-format e4m3 --fp8-recipe blockwise --moe-router-padding-for-fp8"
MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8 --moe-router-padding-for-quantization"
OVERLAP = "--delay-wgrad-compute --overlap-moe-expert-parallel-comm"
GRAPHS = "--cuda-graph-impl transformer_engine --cuda-graph-scope"
RECOMPUTE = "--recompute-granularity selective --recompute-modules"
BALANCED = "--moe-router-force-load-balancing"
MTP = "--mtp-num-layers 1 --mtp-loss-scaling-factor 0.1"

DEEPSEEK_ROUTER = """
    --multi-latent-attention --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048
    --moe-router-topk 8 --moe-router-load-balancing-type seq_aux_loss --moe-router-dtype fp32
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 1e-3
"""
DEEPSEEK_V3 = f"""
    {DEEPSEEK_ROUTER} --num-layers 61 --moe-layer-freq ([0]*3+[1]*58) --num-experts 256 {MTP}
    --moe-router-num-groups 8 --moe-router-group-topk 4 --moe-router-topk-scaling-factor 2.5
    --moe-aux-loss-coeff 1e-4
"""
KIMI_K2 = f"""
    {DEEPSEEK_ROUTER} --num-layers 61 --moe-layer-freq ([0]*1+[1]*60) --num-experts 384
    --moe-router-num-groups 1 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.827
    --moe-aux-loss-coeff 0
"""
QWEN = "--moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-3"
QWEN3 = f"{QWEN} --num-experts 128 --moe-router-topk 8"
QWEN3_30B = f"{QWEN3} --num-layers 48 --moe-ffn-hidden-size 768"
QWEN3_235B = f"{QWEN3} --num-layers 94 --moe-ffn-hidden-size 1536 --moe-router-dtype fp32"

# The size of the expert group, and the other flags.
RECIPES = {
    "zoo DeepSeek-V3 H100": (
        64,
        f"{DEEPSEEK_V3} {FUSED} {DEEPEP} {FP8} {OVERLAP} {RECOMPUTE} mla_up_proj mlp",
    ),
    "zoo DeepSeek-V3 B200": (
        32,
        f"""{DEEPSEEK_V3} {FUSED} {DEEPEP} --moe-deepep-num-sms 24 {MXFP8} {BALANCED}
        {RECOMPUTE} mlp mla_up_proj""",
    ),
    "zoo DeepSeek-V3 GB200": (
        64,
        f"""{DEEPSEEK_V3} {FUSED} {HYBRIDEP} --moe-hybridep-num-sms 32 {MXFP8} {BALANCED}
        {RECOMPUTE} mlp {GRAPHS} attn moe_router moe_preprocess --te-rng-tracker
        --cuda-graph-warmup-steps 0""",
    ),
    "zoo Kimi-K2 GB200": (
        64,
        f"""{KIMI_K2} {FUSED} {HYBRIDEP} --moe-hybridep-num-sms 32 {MXFP8} {BALANCED}
        --moe-permute-fusion-into-hybridep {RECOMPUTE} mla_up_proj mlp layernorm moe_act
        --fine-grained-activation-offloading --offload-modules expert_fc1 --te-rng-tracker""",
    ),
    "zoo Qwen3-235B H100": (
        32,
        f"""{QWEN3_235B} {FUSED} {DEEPEP} {OVERLAP} {BALANCED} {RECOMPUTE} moe_act layernorm
        {GRAPHS} moe_router moe_preprocess""",
    ),
    "zoo Qwen3-235B GB200": (
        64,
        f"""{QWEN3_235B} {FUSED} {HYBRIDEP} --moe-hybridep-num-sms 32 {MXFP8} {OVERLAP} {BALANCED}
        {RECOMPUTE} moe_act layernorm {GRAPHS} attn moe_router moe_preprocess
        --fine-grained-activation-offloading --offload-modules expert_fc1 moe_act
        --delay-offload-until-cuda-graph""",
    ),
    "zoo Qwen3-235B GB300": (
        64,
        f"""{QWEN3_235B} {FUSED} {HYBRIDEP} --moe-hybridep-num-sms 32 {MXFP8} {OVERLAP} {BALANCED}
        {GRAPHS} attn moe_router moe_preprocess""",
    ),
    "zoo Qwen3-30B H100": (
        8,
        f"""{QWEN3_30B} --moe-router-dtype fp32 {FUSED} {DEEPEP} {BALANCED}
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
    ),
    "zoo Qwen3-Next-80B H100": (
        32,
        f"""{QWEN} --num-layers 48 --num-experts 512 --moe-router-topk 10 --moe-ffn-hidden-size 512
        --moe-shared-expert-intermediate-size 512 --moe-shared-expert-gate --moe-router-dtype fp32
        {MTP} {FUSED} --moe-enable-deepep {DEEPEP} {BALANCED}
        {RECOMPUTE} moe_act shared_experts layernorm""",
    ),
    "zoo Mixtral-8x22B H100": (
        8,
        f"""--num-layers 56 --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2
        --moe-router-load-balancing-type aux_loss {FUSED} --moe-token-dispatcher-type alltoall
        {FP8} {BALANCED}""",
    ),
    "Bridge DeepSeek-V3 1024 H100": (
        64,
        f"""{DEEPSEEK_V3} --moe-router-pre-softmax --moe-grouped-gemm --moe-permute-fusion
        {HYBRIDEP} --moe-hybridep-num-sms 16""",
    ),
    "Bridge Qwen3-30B 8 H100": (
        4,
        f"""{QWEN3_30B} --moe-grouped-gemm --moe-permute-fusion {DEEPEP} --moe-hybridep-num-sms 16
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
    ),
    "Bridge Qwen3-30B 16 H100": (
        16,
        f"""{QWEN3_30B} {FUSED} {HYBRIDEP} --moe-hybridep-num-sms 32
        {GRAPHS} moe_router moe_preprocess --te-rng-tracker""",
    ),
}
