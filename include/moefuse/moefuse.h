/* moefuse: the expert MLP of mixture-of-experts models, forward and backward, on CPUs and GPUs.
 *
 * Sizes: E experts, R rows, H hidden size, F expert size. Rows are sorted by expert: expert e owns
 * the next counts[e] of them. Rows past the sum of the counts are spare: they are never read, and
 * they are zero in every result.
 *
 * A pass is one call. It checks all its arguments first, and on failure has changed nothing. On a
 * GPU it only queues kernels: it neither allocates nor synchronises, so a CUDA graph can capture
 * it. Results are overwritten unless stated, and must not overlap each other or any input. All
 * functions may be called from any thread. */
#ifndef MOEFUSE_MOEFUSE_H
#define MOEFUSE_MOEFUSE_H

#include <stddef.h>
#include <stdint.h>

#define MOEFUSE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum moefuse_status {
  MOEFUSE_OK = 0,
  MOEFUSE_BAD_VALUE = 1, /* a shape, stride, device, count or size */
  MOEFUSE_BAD_TYPE = 2,  /* a dtype */
  MOEFUSE_NO_KERNEL = 3, /* see moefuse_describe_device */
  MOEFUSE_CUDA_FAILURE = 4,
  MOEFUSE_OUT_OF_MEMORY = 5,
  MOEFUSE_INTERNAL_ERROR = 6
} moefuse_status;

/* Why this thread's latest failed call failed: the argument, what was expected and what came.
 * Valid until its next failure. */
MOEFUSE_API const char* moefuse_last_error(void);

/* ---- Tensors ---- */

enum moefuse_dtype {
  MOEFUSE_ABSENT = 0, /* so that a zeroed tensor is an optional argument left out */
  MOEFUSE_BFLOAT16 = 1,
  MOEFUSE_FLOAT16 = 2,
  MOEFUSE_FLOAT32 = 3,
  MOEFUSE_FLOAT64 = 4,
  MOEFUSE_INT32 = 5,
  MOEFUSE_INT64 = 6,
  MOEFUSE_FLOAT8_E4M3 = 7,
  MOEFUSE_UINT8 = 8
};

enum { MOEFUSE_CPU = -1, MOEFUSE_MAX_RANK = 3 };

/* A view of the caller's memory. Strides count elements.
 *
 * Matrices (rank 2) and weights (rank 3) have the compute type, which is that of x: bfloat16,
 * float16, or on the CPU float32. Their data is 16-byte aligned. A matrix has contiguous rows; a
 * weight has either of its last two dimensions contiguous. Their other strides are multiples of 8,
 * and rows do not overlap. Vectors (rank 1) may have any stride. */
typedef struct moefuse_tensor {
  void* data;
  int32_t dtype;  /* a moefuse_dtype */
  int32_t device; /* MOEFUSE_CPU or a CUDA device number */
  int64_t rank;
  int64_t shape[MOEFUSE_MAX_RANK];
  int64_t strides[MOEFUSE_MAX_RANK];
  /* Null, except for a discrete weight or weight gradient: then the address of each expert's
   * matrix, in place of data and strides[0]. The array is on the host, and is read during the call
   * only. The matrices may lie anywhere on the device, each 16-byte aligned. */
  void* const* experts;
} moefuse_tensor;

/* Where and with what a pass runs. Its device is that of x, whichever device is current. */
typedef struct moefuse_context {
  void* workspace; /* on the device of x, 16-byte aligned; free again once the pass has run */
  size_t workspace_bytes; /* at least what the pass's workspace query says */
  void* stream;           /* a cudaStream_t; unused on the CPU */
  int32_t threads;        /* CPU threads, or 0 for OpenMP's default; unused on a GPU */
} moefuse_context;

/* ---- Recipes: in what a layer's GEMMs multiply ----
 *
 * Under a recipe, widths are multiples of 32, and two more kinds of tensor appear.
 *
 * A weight may be quantized already, in the recipe's format. Its strides are then multiples of 16,
 * and its gradient has the compute type.
 *
 *   MOEFUSE_FP8_BLOCK  E4M3, with float32 scales [E, ceil(out / 128), ceil(in / 128)] of any
 *                      strides.
 *   MOEFUSE_MXFP8      E4M3, with swizzled uint8 scales: a contiguous matrix for each expert,
 *                      packed or discrete. It has the shape of the unswizzled scales of the weight
 *                      as that lies in memory, be they rowwise or columnwise.
 *   MOEFUSE_NVFP4      uint8, and so half as long in its contiguous dimension, along which its
 *                      blocks run. Scales are as for MXFP8, and amax is float32 [E].
 *
 * "Blocks" are a matrix [R, C] as a weight gradient reads it, passed from one call to a later one
 * with the same counts. They are uint8 and 16-byte aligned, and their content is private to one
 * version of the library. With B = (R + 127 min(R, E)) / 128 and W = ceil(C / 128), their shape is:
 *
 *   MOEFUSE_FP8_BLOCK  [B, W, MOEFUSE_BLOCK_BYTES], with the last two dimensions contiguous
 *   MOEFUSE_MXFP8      [B W MOEFUSE_BLOCK_BYTES + 4 E]
 *   MOEFUSE_NVFP4      [B W MOEFUSE_NVFP4_BLOCK_BYTES + 4 E] */

enum moefuse_recipe_kind {
  MOEFUSE_NO_RECIPE = 0,
  MOEFUSE_FP8_BLOCK = 1,
  MOEFUSE_MXFP8 = 2,
  MOEFUSE_NVFP4 = 3
};

enum { MOEFUSE_BLOCK_BYTES = 16896, MOEFUSE_NVFP4_BLOCK_BYTES = 9216 };

typedef struct moefuse_recipe {
  int32_t kind;        /* a moefuse_recipe_kind */
  int32_t fp32_scales; /* FP8 blocks: 0 makes every scale a power of two */
  int32_t no_hadamard; /* these two are for NVFP4 */
  int32_t no_stochastic_rounding;
} moefuse_recipe;

/* ---- Grouped linear: y[r] = w[e] x[r] + bias_scale[r] * bias[e] ---- */

typedef struct moefuse_linear {
  moefuse_tensor x; /* [R, in] */
  moefuse_tensor w; /* [E, out, in] */
  /* [E], int32 or int64, on the CPU or the device of x. Counts on a GPU are read only there, and
   * bad ones end in a device assertion. */
  moefuse_tensor counts;
  moefuse_tensor bias;       /* optional [E, out] */
  moefuse_tensor bias_scale; /* optional [R], of any floating type; needs bias */
  moefuse_recipe recipe;
  moefuse_tensor w_scales; /* present if w is quantized */
  /* Optional, under a recipe: blocks that the forward pass fills from x. The backward pass then
   * reads them, and of x only the shape. */
  moefuse_tensor x_blocks;
  moefuse_tensor w_amax; /* present if w is NVFP4 */
  /* For a backward pass that rounds stochastically: int64 [1] on the device of x, and read there.
   * The same key gives the same bits, so give each pass a new one. */
  moefuse_tensor random_key;
} moefuse_linear;

/* Each has the shape and dtype of its input, and strides of its own. Absent ones cost nothing. */
typedef struct moefuse_linear_gradients {
  moefuse_tensor x;
  moefuse_tensor w;
  moefuse_tensor bias;
  moefuse_tensor bias_scale;
  moefuse_tensor dy_blocks; /* under a recipe: dy as blocks, for moefuse_weight_gradient */
} moefuse_linear_gradients;

/* The workspace of the forward pass, and without a recipe of either pass. Like every query, it
 * checks the layer and launches nothing. */
MOEFUSE_API moefuse_status moefuse_linear_workspace(const moefuse_linear* layer, size_t* bytes);

/* y is [R, out]. */
MOEFUSE_API moefuse_status moefuse_linear_forward(const moefuse_linear* layer,
                                                  const moefuse_tensor* y,
                                                  const moefuse_context* context);

MOEFUSE_API moefuse_status moefuse_linear_backward_workspace(
    const moefuse_linear* layer, const moefuse_linear_gradients* gradients, size_t* bytes);

/* dy is [R, out]. */
MOEFUSE_API moefuse_status moefuse_linear_backward(const moefuse_linear* layer,
                                                   const moefuse_tensor* dy,
                                                   const moefuse_linear_gradients* gradients,
                                                   const moefuse_context* context);

/* ---- A weight gradient on its own: dw[e] = the sum over its rows of dy[r] x[r]^T ----
 *
 * For one that is computed later than the rest, kept in another type, or added up over batches. It
 * follows a recipe if x and dy are both blocks. */

typedef struct moefuse_weight_gradient {
  moefuse_tensor x;      /* [R, in] */
  moefuse_tensor dy;     /* [R, out] */
  moefuse_tensor counts; /* as in moefuse_linear */
  moefuse_tensor dw;     /* [E, out, in], of float32, bfloat16 or float16 whatever x is */
  /* Nonzero adds the FP32 sums to dw, rounds once, and leaves an empty expert's matrix alone. */
  int32_t accumulate;
  moefuse_recipe recipe; /* that of the blocks; FP8 ones may leave it zeroed */
} moefuse_weight_gradient;

MOEFUSE_API moefuse_status moefuse_weight_gradient_workspace(const moefuse_weight_gradient* layer,
                                                             size_t* bytes);

MOEFUSE_API moefuse_status moefuse_weight_gradient_run(const moefuse_weight_gradient* layer,
                                                       const moefuse_context* context);

/* ---- Activations ----
 *
 * A gated one takes 2F columns, gate and up, to F. MOEFUSE_RELU2 has no gate: wherever a shape
 * below says 2F, it has F. */

enum moefuse_activation_kind {
  MOEFUSE_SWIGLU = 0, /* gate * sigmoid(gate) * up */
  /* a * sigmoid(alpha * a) * (clamp(up, -limit, limit) + offset), where a = min(gate, limit) */
  MOEFUSE_CLAMPED_GEGLU = 1,
  MOEFUSE_GEGLU = 2, /* gelu(gate) * up, with the tanh form of gelu */
  MOEFUSE_RELU2 = 3  /* max(z, 0)^2 */
};

typedef struct moefuse_activation {
  int32_t kind; /* a moefuse_activation_kind */
  /* 0: the first half of z is the gate. Otherwise gate and up alternate in runs of this many
   * columns, gate first: 1, or a multiple of 8 that divides F. */
  int32_t interleave;
  float limit; /* these three are read by MOEFUSE_CLAMPED_GEGLU only */
  float alpha;
  float offset;
} moefuse_activation;

/* y[r] = probs[r] * f(x[r]) on its own. It knows no experts and needs no workspace. */
typedef struct moefuse_scaled_activation {
  moefuse_tensor x;     /* [R, 2F] */
  moefuse_tensor probs; /* optional [R], of any floating type */
  moefuse_activation activation;
} moefuse_scaled_activation;

/* As moefuse_linear_gradients. */
typedef struct moefuse_scaled_activation_gradients {
  moefuse_tensor x;
  moefuse_tensor probs;
} moefuse_scaled_activation_gradients;

/* Checks the layer and launches nothing, as a workspace query would. */
MOEFUSE_API moefuse_status moefuse_scaled_activation_check(const moefuse_scaled_activation* layer);

/* y is [R, F]. */
MOEFUSE_API moefuse_status moefuse_scaled_activation_forward(const moefuse_scaled_activation* layer,
                                                             const moefuse_tensor* y,
                                                             const moefuse_context* context);

/* dy is [R, F]. */
MOEFUSE_API moefuse_status moefuse_scaled_activation_backward(
    const moefuse_scaled_activation* layer, const moefuse_tensor* dy,
    const moefuse_scaled_activation_gradients* gradients, const moefuse_context* context);

/* ---- Grouped MLP ----
 *
 *   z[r] = w1[e] x[r] + b1[e]
 *   h[r] = probs[r] * f(z[r])
 *   y[r] = w2[e] h[r] + bias_scale[r] * b2[e] */

typedef struct moefuse_mlp {
  moefuse_tensor x;          /* [R, H] */
  moefuse_tensor w1;         /* [E, 2F, H] */
  moefuse_tensor w2;         /* [E, H, F] */
  moefuse_tensor counts;     /* as in moefuse_linear */
  moefuse_tensor probs;      /* optional [R], of any floating type */
  moefuse_tensor b1;         /* optional [E, 2F] */
  moefuse_tensor b2;         /* optional [E, H] */
  moefuse_tensor bias_scale; /* optional [R], of any floating type; needs b2 */
  moefuse_activation activation;
  /* Optional [E, F, H]: the up projection, where it is a tensor of its own. w1 is then the gate
   * alone, [E, F, H] with the same last two strides, and the activation has no interleave. */
  moefuse_tensor w1_up;
  moefuse_recipe recipe;
  moefuse_tensor w1_scales;    /* these four as in moefuse_linear */
  moefuse_tensor w1_up_scales; /* with the last two strides of w1_scales */
  moefuse_tensor w2_scales;
  moefuse_tensor x_blocks;
  moefuse_tensor w1_amax; /* these three as in moefuse_linear; w1_up shares this one */
  moefuse_tensor w2_amax;
  moefuse_tensor random_key;
} moefuse_mlp;

/* Each has the shape and dtype of its input, and strides of its own. Absent ones cost nothing. */
typedef struct moefuse_mlp_gradients {
  moefuse_tensor x;
  moefuse_tensor w1;
  moefuse_tensor w2;
  moefuse_tensor probs;
  moefuse_tensor b1;
  moefuse_tensor b2;
  moefuse_tensor bias_scale;
  moefuse_tensor w1_up;
  /* For moefuse_weight_gradient, which makes that of w1 from (x, z) and that of w2 from (h, dy).
   * Under a recipe they are blocks. With w1_up, FP8 ones of z are the gate's and then the up's. */
  moefuse_tensor z;         /* [R, 2F], the gradient of z */
  moefuse_tensor h;         /* [R, F], h itself */
  moefuse_tensor dy_blocks; /* under a recipe only */
} moefuse_mlp_gradients;

/* Which steps of the layer's recipe stay out of the GEMMs, and why, or "" if none.
 * The text lives as long as the library. */
MOEFUSE_API moefuse_status moefuse_mlp_unfused_steps(const moefuse_mlp* layer, const char** text);

MOEFUSE_API moefuse_status moefuse_mlp_forward_workspace(const moefuse_mlp* layer, size_t* bytes);

/* y is [R, H]. z is [R, 2F], to be kept for the backward pass; null or absent if none follows. */
MOEFUSE_API moefuse_status moefuse_mlp_forward(const moefuse_mlp* layer, const moefuse_tensor* y,
                                               const moefuse_tensor* z,
                                               const moefuse_context* context);

MOEFUSE_API moefuse_status moefuse_mlp_backward_workspace(const moefuse_mlp* layer,
                                                          const moefuse_mlp_gradients* gradients,
                                                          size_t* bytes);

/* dy is [R, H]. z is the forward pass's; the gradients of b2 and bias_scale do not need it. */
MOEFUSE_API moefuse_status moefuse_mlp_backward(const moefuse_mlp* layer, const moefuse_tensor* dy,
                                                const moefuse_tensor* z,
                                                const moefuse_mlp_gradients* gradients,
                                                const moefuse_context* context);

/* ---- Routed MLP: T tokens in any order, each with K slots that name an expert ----
 *
 *   y[t] = the sum over k of probs[t, k] * (w2[e] f(w1[e] x[t] + b1[e]) + b2[e])
 *
 * where e = expert_ids[t, k]. An id of E or -1 skips its slot. */

typedef struct moefuse_moe {
  /* Its x is [T, H] and its probs [T, K], of any strides. It has no counts, bias_scale or
   * x_blocks. */
  moefuse_mlp experts;
  /* [T, K], int32 or int64, of any strides, on the device of x. Ids on a GPU are read only there,
   * and bad ones end in a device assertion. */
  moefuse_tensor expert_ids;
  /* Optional, for ids of which many are skipped: z and the workspace have room for this many slots,
   * not T K. Any more, counted by expert and then by token, are skipped too. */
  int64_t slot_capacity;
} moefuse_moe;

/* Which configuration of the kernels the layer's forward pass runs, and why.
 * The text lives as long as the library. */
MOEFUSE_API moefuse_status moefuse_moe_configuration(const moefuse_moe* layer, const char** text);

MOEFUSE_API moefuse_status moefuse_moe_forward_workspace(const moefuse_moe* layer, size_t* bytes);

/* y is [T, H]. z is [T K, 2F], or as long as a smaller slot_capacity, to be kept for the backward
 * pass; null or absent if none follows. Its content is private, and may stay partly unwritten. */
MOEFUSE_API moefuse_status moefuse_moe_forward(const moefuse_moe* layer, const moefuse_tensor* y,
                                               const moefuse_tensor* z,
                                               const moefuse_context* context);

/* Of the gradients, bias_scale, z, h and dy_blocks are absent. */
MOEFUSE_API moefuse_status moefuse_moe_backward_workspace(const moefuse_moe* layer,
                                                          const moefuse_mlp_gradients* gradients,
                                                          size_t* bytes);

/* dy is [T, H]. z is the forward pass's; the gradient of b2 does not need it. */
MOEFUSE_API moefuse_status moefuse_moe_backward(const moefuse_moe* layer, const moefuse_tensor* dy,
                                                const moefuse_tensor* z,
                                                const moefuse_mlp_gradients* gradients,
                                                const moefuse_context* context);

/* ---- Exchange: tokens on their way to experts that are spread over W ranks, and back ----
 *
 * Rank r holds the r-th E / W experts. A token goes to each rank that it needs as one "parcel",
 * which the receiver gives to moefuse_moe as a token. The transport is the caller's.
 *
 * Parcels lie in order of rank and then of token. Without a capacity they have no gaps, and there
 * is room for P = T min(K, W). With one, those for rank r begin at r * capacity, P = W * capacity,
 * and the slots of tokens that find no room are dropped. */

typedef struct moefuse_exchange {
  moefuse_tensor x;      /* [T, H] */
  moefuse_tensor probs;  /* optional [T, K], of any floating type and any strides */
  moefuse_tensor routes; /* int32 [2 T K], from the plan to the other steps; private */
  int32_t top_k;
  int32_t experts;
  int32_t ranks;
  int32_t capacity; /* parcels for each rank, or 0 for as many as it takes */
} moefuse_exchange;

/* For the plan. The other steps need none. */
MOEFUSE_API moefuse_status moefuse_exchange_workspace(const moefuse_exchange* job, size_t* bytes);

/* From expert_ids, as in moefuse_moe, and probs, to the routes and:
 *
 *   parcel_slots  int32 [P K 2]. For each slot of each parcel, its expert's number on that rank and
 *                 the bits of its float32 prob. Other ranks' slots and unused parcels have -1.
 *   loads         int32 [3 W]. For each rank, the parcels that it would get without a capacity.
 *                 Then for each the slots that it gets, and then those that are dropped. */
MOEFUSE_API moefuse_status moefuse_exchange_plan(const moefuse_exchange* job,
                                                 const moefuse_tensor* expert_ids,
                                                 const moefuse_tensor* parcel_slots,
                                                 const moefuse_tensor* loads,
                                                 const moefuse_context* context);

/* Copies each row of x into its parcels, [P, H]. Unused ones stay unwritten. */
MOEFUSE_API moefuse_status moefuse_exchange_pack(const moefuse_exchange* job,
                                                 const moefuse_tensor* parcels,
                                                 const moefuse_context* context);

/* The way back: each row of x becomes the sum of its parcels, as moefuse_moe sums slots. */
MOEFUSE_API moefuse_status moefuse_exchange_unpack(const moefuse_exchange* job,
                                                   const moefuse_tensor* parcels,
                                                   const moefuse_context* context);

/* For their gradient: each of the probs becomes its slot's value in parcel_probs, float32 [P K], or
 * 0 if that stayed behind. Like the plan, it reads only the shape of x. */
MOEFUSE_API moefuse_status moefuse_exchange_unpack_probs(const moefuse_exchange* job,
                                                         const moefuse_tensor* parcel_probs,
                                                         const moefuse_context* context);

/* ---- Quantized tensors. docs/fp8.md and docs/microscaling.md give their layouts. ----
 *
 * Their arrays are contiguous vectors as long as the layout says, 16-byte aligned if of bytes. */

enum moefuse_format {
  MOEFUSE_FP8_1X128 = 0,
  MOEFUSE_FP8_128X128 = 1,
  MOEFUSE_MXFP8_1X32 = 2,
  MOEFUSE_NVFP4_1X16 = 3,
  MOEFUSE_NVFP4_16X16 = 4
};

typedef struct moefuse_quantization {
  /* [R, C] or a stack [E, R, C], laid out like a weight. On a GPU too it may be float32. For FP8
   * blocks it has any size. For MXFP8 and NVFP4 its rows are contiguous, and whole blocks. */
  moefuse_tensor x;
  moefuse_tensor counts; /* optional, for a matrix with contiguous rows: as in moefuse_linear */
  moefuse_tensor data;   /* E4M3, or for NVFP4 uint8 */
  moefuse_tensor scales; /* uint8, or for FP8 blocks float32 */
  int32_t format;        /* a moefuse_format */
  int32_t columnwise;
  int32_t fp32_scales; /* as in moefuse_recipe */
  int32_t hadamard;    /* for columnwise NVFP4; dequantizing undoes it */
  int32_t swizzled;    /* these two are for dequantizing only */
  int32_t transposed;  /* columnwise MXFP8 from a broadcast, whose data is that of FP8 blocks */
  moefuse_tensor amax; /* NVFP4: float32, one for each matrix or expert */
  moefuse_tensor random_key; /* optional, for NVFP4: round stochastically, as in moefuse_linear */
} moefuse_quantization;

/* The workspace of either direction. */
MOEFUSE_API moefuse_status moefuse_quantization_workspace(const moefuse_quantization* job,
                                                          size_t* bytes);

/* From x to data and scales. */
MOEFUSE_API moefuse_status moefuse_quantize(const moefuse_quantization* job,
                                            const moefuse_context* context);

/* From data and scales to x, which is float32 and not discrete. */
MOEFUSE_API moefuse_status moefuse_dequantize(const moefuse_quantization* job,
                                              const moefuse_context* context);

/* From the scales of a quantized tensor to swizzled ones, as Blackwell's tensor cores read them. */
typedef struct moefuse_scale_conversion {
  moefuse_tensor scales;
  moefuse_tensor counts;   /* optional, as in moefuse_quantization */
  moefuse_tensor swizzled; /* uint8, and all of it is written */
  int64_t matrices;        /* these three are the shape of x in moefuse_quantization */
  int64_t rows;
  int64_t columns;
  int32_t format;
  int32_t columnwise;
} moefuse_scale_conversion;

/* For either of the next two entries. Of a list, the first job tells. */
MOEFUSE_API moefuse_status moefuse_scale_conversion_workspace(const moefuse_scale_conversion* job,
                                                              size_t* bytes);

/* For MXFP8 and NVFP4. Padding is not read, and becomes 0. */
MOEFUSE_API moefuse_status moefuse_swizzle_scales(const moefuse_scale_conversion* job,
                                                  const moefuse_context* context);

/* For FP8 blocks: the scales with which the same data is MXFP8. A GPU takes one launch for 128
 * jobs, and only a job on its own may have counts. A scale that is no power of two is refused: on a
 * GPU, by a device assertion. */
MOEFUSE_API moefuse_status moefuse_broadcast_scales(const moefuse_scale_conversion* jobs,
                                                    size_t count, const moefuse_context* context);

/* MXFP8 or NVFP4 weights as a grouped GEMM takes them. */
typedef struct moefuse_weight_packing {
  /* Both have a contiguous matrix for each of E weights, and are packed or discrete. Those of
   * columnwise NVFP4 are the rowwise ones of the transpose. */
  moefuse_tensor data;
  moefuse_tensor scales;
  moefuse_tensor pointers; /* int64 [2 E]: to each one's data, and then to its part of buffer */
  moefuse_tensor buffer;   /* uint8, as many as all scales: they are swizzled into it */
  int32_t format;
  int32_t columnwise;
  int32_t swizzled; /* the scales are so already */
} moefuse_weight_packing;

/* A GPU takes one launch for 256 weights. It needs no workspace. */
MOEFUSE_API moefuse_status moefuse_pack_weights(const moefuse_weight_packing* job,
                                                const moefuse_context* context);

/* ---- The library and the machine ---- */

/* While it is nonzero, Hopper too runs the "sm80" kernels, on all threads. Workspace sizes change
 * with it. Returns what it was. */
MOEFUSE_API int32_t moefuse_force_portable_kernels(int32_t forced);

/* From now on, on all threads, the "sm90" GEMMs leave at least this many SMs to other kernels, but
 * keep one or two. No result changes. `before` is optional, and gets what it was. */
MOEFUSE_API moefuse_status moefuse_reserve_sms(int64_t count, int64_t* before);

/* The strings live as long as the library. */
typedef struct moefuse_device_report {
  const char* name;
  const char* kernels; /* "blas", "sm90", "sm80", or "" if the device cannot be used */
  const char* reason;
} moefuse_device_report;

/* `device` is MOEFUSE_CPU or a CUDA device number. */
MOEFUSE_API moefuse_status moefuse_describe_device(int32_t device, moefuse_device_report* report);

MOEFUSE_API const char* moefuse_version(void);

/* The size of a struct of this header, such as "moefuse_mlp", or 0. Bindings check theirs by it. */
MOEFUSE_API size_t moefuse_struct_size(const char* name);

#ifdef __cplusplus
}
#endif

#endif /* MOEFUSE_MOEFUSE_H */
