# What the other back ends cost where they have not been measured. engine.yaml explains the fields.
#
# They all run bf16 weights, so `int8_gmacs` is their rate for those, by kind of CPU. The Zen 5
# rates and `max_core_gb_s` are worked back from SmolLM2-1.7B's prefill and decode speeds on two
# Zen 5 cores. The other rates are assumed: with AMX, a fifth of its bf16 peak, and on Ice Lake,
# which has no bf16, half of its float32 peak. Calibration replaces the speeds and `runtime_mb`.
# On a CPU with none of the flags in `bf16_needs`, weights and KV are float32, at twice the size.
# On one with none of those in `cpu_needs`, the back end does not start.
format: 1

torch:
  int8_gmacs: {avx2: 10, avx512vnni: 60, avx512vnni/zen5: 100, avx512vnni/icelake: 48,
               neon: 15, portable: 3}
  attention_share: &attention {avx2: 0.3, avx512vnni: 0.3, neon: 0.3, portable: 0.3}
  max_core_gb_s: 5
  costs: &costs
    barriers_per_layer: 40
    layer_s: 6.0e-4
    step_s: 1.0e-3
    logit_s: 1.0e-8
    mixes_steps: true
    chunks_prompts: true
    shares_weights: false
    runtime_mb: 600
    scored_logit_bytes: 4   # to score a prompt: for each token of a step, and each logit
    row_bytes: 0
    column_bytes: 0
    kv_scale_bytes: 0
    kv_copies: 1
    conversion_mb: 0
    conversion_unit_bytes: 0

zentorch:
  cpu_needs: {avx512f: AVX-512}
  bf16_needs: &bf16 [avx512_bf16, amx_bf16, bf16]
  int8_gmacs: {avx2: 10, avx512vnni: 80, avx512vnni/zen5: 140, avx512vnni/icelake: 48,
               neon: 15, portable: 3}
  attention_share: *attention
  max_core_gb_s: 15
  costs:
    <<: *costs
    barriers_per_layer: 20
    layer_s: 3.0e-4
    runtime_mb: 1500        # the compiler stays in memory

ipex:
  cpu_needs: {avx2: AVX2}
  bf16_needs: [avx512bw]
  int8_gmacs: {avx2: 10, avx512vnni: 60, avx512vnni/zen5: 90, avx512vnni/icelake: 48,
               avx512vnni/sapphirerapids: 310, avx512vnni/emeraldrapids: 300,
               avx512vnni/graniterapids: 350, neon: 15, portable: 3}
  attention_share: *attention
  max_core_gb_s: 15
  costs:
    <<: *costs
    barriers_per_layer: 20
    layer_s: 3.0e-4
    runtime_mb: 1800        # measured with PyPI's torch 2.8, which loads CUDA's libraries

vllm:
  cpu_needs: {avx2: AVX2, asimd: Arm}
  bf16_needs: *bf16
  int8_gmacs: {avx2: 10, avx512vnni: 100, avx512vnni/zen5: 180, avx512vnni/icelake: 48,
               avx512vnni/sapphirerapids: 310, avx512vnni/emeraldrapids: 300,
               avx512vnni/graniterapids: 350, neon: 15, portable: 3}
  attention_share: *attention
  max_core_gb_s: 13
  costs:
    <<: *costs
    barriers_per_layer: 20
    layer_s: 3.0e-4
    step_s: 2.0e-3
    runtime_mb: 2800
    scored_logit_bytes: 18
