// The C ABI's tensors, models and training, on a table of two devices.

#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <hotloop.h>
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define LIST(type, ...) (type[]){__VA_ARGS__}, COUNT(((type[]){__VA_ARGS__}))
#define SETTINGS(...) LIST(hotloop_setting, __VA_ARGS__)
#define OF(...) LIST(hotloop_tensor *, __VA_ARGS__)
#define WITH(...) LIST(double, __VA_ARGS__)
#define SHAPE(...) LIST(size_t, __VA_ARGS__)
#define NONE NULL, 0

#define OK(call) EXPECT((call) == HOTLOOP_STATUS_OK || !fprintf(stderr, "%s\n", hotloop_last_error()))
#define FAILS(call, status, text) EXPECT((call) == (status) && is_error_of(#call, hotloop_last_error(), text))
#define INVALID(call, text) FAILS(call, HOTLOOP_STATUS_INVALID, text)
#define HOLDS(tensor, ...) EXPECT(holds(tensor, WITH(__VA_ARGS__)))

static bool on_cpu;

static hotloop_tensor *apply(const char *name, hotloop_tensor **inputs, size_t count, double *numbers, size_t number_count) {
  hotloop_tensor *result;
  OK(hotloop_apply(name, inputs, count, numbers, number_count, &result));
  return result;
}

static hotloop_tensor *floats(size_t *shape, size_t rank, double *values, size_t count) {
  float narrow[64];
  hotloop_tensor *tensor;
  for (size_t index = 0; index < count; index++) narrow[index] = (float)values[index];
  OK(hotloop_tensor_create(HOTLOOP_F32, shape, rank, narrow, count * sizeof(float), &tensor));
  return tensor;
}

static bool holds(hotloop_tensor *tensor, double *expected, size_t count) {
  float found[64];
  OK(hotloop_tensor_read(tensor, HOTLOOP_F32, found, count * sizeof(float)));
  for (size_t index = 0; index < count; index++)
    if (!(fabs(found[index] - expected[index]) < 1e-4)) return !fprintf(stderr, "[%zu] is %g\n", index, found[index]);
  return true;
}

static hotloop_tensor *value_of(hotloop_params *params, const char *name) {
  hotloop_tensor *value;
  OK(hotloop_params_get(params, name, &value));
  return value;
}

static void operations_along_an_axis(void) {
  hotloop_tensor *x = floats(SHAPE(4), WITH(1, 4, 2, 3)), *pair = floats(SHAPE(2), WITH(10, 1));
  hotloop_tensor *ids = apply("cast", OF(floats(SHAPE(2), WITH(3, 0))), WITH(HOTLOOP_I64));
  HOLDS(apply("atan", OF(pair), NONE), atan(10), atan(1));
  HOLDS(apply("prod", OF(x), NONE), 24);
  HOLDS(apply("vector_norm_keepdim", OF(x), WITH(2, 0)), sqrt(30));
  HOLDS(apply("top_k", OF(x), WITH(0, 2)), 4, 3);
  HOLDS(apply("top_k_positions", OF(x), WITH(0, 2)), 1, 3);
  HOLDS(apply("slice_by", OF(x), WITH(0, 1, 4, 2)), 4, 3);
  HOLDS(apply("scatter", OF(x, ids, pair), WITH(0)), 1, 4, 2, 10);
  HOLDS(apply("scatter_add", OF(x, ids, pair), WITH(0)), 2, 4, 2, 13);
  HOLDS(apply("scatter_max", OF(x, ids, pair), WITH(0)), 1, 4, 2, 10);
  HOLDS(apply("pad_reflect", OF(x), WITH(0, 1, 2)), 4, 1, 4, 2, 3, 2, 4);
  HOLDS(apply("pad_replicate", OF(pair), WITH(0, 1, 2)), 10, 10, 1, 1, 1);
  HOLDS(apply("resize_nearest", OF(x), WITH(0, 2)), 1, 2);
  HOLDS(apply("resize_linear", OF(pair), WITH(0, 3)), 10, 5.5, 1);
  HOLDS(apply("resize_cubic", OF(x), WITH(0, 1)), 0.59375 * 6 - 0.09375 * 4);
  HOLDS(apply("adaptive_avg_pool", OF(x), WITH(0, 3)), 2.5, 3, 2.5);
  HOLDS(apply("adaptive_max_pool", OF(x), WITH(0, 3)), 4, 4, 3);
  HOLDS(apply("einsum i,j->j", OF(x, pair), NONE), 100, 10);
  HOLDS(apply("embedding", OF(apply("reshape", OF(x), WITH(4, 1)), ids), WITH(0)), 3, 1);
  hotloop_tensor *line = apply("reshape", OF(x), WITH(1, 1, 4)), *taps = apply("reshape", OF(pair), WITH(1, 1, 2));
  HOLDS(apply("conv1d", OF(line, taps), WITH(2, 1, 1, 1)), 1, 42, 30);
  line = apply("reshape", OF(x), WITH(1, 1, 4, 1, 1)), taps = apply("reshape", OF(pair), WITH(1, 1, 2, 1, 1));
  HOLDS(apply("conv3d", OF(line, taps), WITH(1, 0, 2, 1)), 12, 43);
  hotloop_tensor *logits = apply("broadcast_to", OF(apply("ln", OF(x), NONE)), WITH(2, 4));
  HOLDS(apply("cross_entropy", OF(logits, ids, x), WITH(-1)), -(3 * log(0.3) + log(0.1)) / 4);
  hotloop_tensor *square = apply("reshape", OF(x), WITH(1, 1, 2, 2));
  HOLDS(apply("max_pool2d", OF(apply("pad", OF(square), WITH(3, 0, 1, 7))), WITH(2, 2, 0, 1)), 4, 7);
  // Of two steps, the paths 1 1, 0 1 and 1 0 give the label 1.
  hotloop_tensor *one = apply("cast", OF(floats(SHAPE(1), WITH(1))), WITH(HOTLOOP_I64));
  logits = apply("ln", OF(apply("reshape", OF(x), WITH(1, 2, 2))), NONE);
  HOLDS(apply("ctc_loss", OF(logits, apply("unsqueeze", OF(one), WITH(0)), apply("add", OF(one), WITH(1)), one), WITH(0)), -log(12 + 3 + 8));
}

static void attention_and_rotary_take_options(void) {
  hotloop_tensor *q = floats(SHAPE(1, 1, 3, 1), WITH(0, 0, 0)), *v = floats(SHAPE(1, 1, 3, 1), WITH(3, 6, 12)), *result;
  hotloop_tensor *ids = apply("cast", OF(floats(SHAPE(1, 3), WITH(0, 1, 1))), WITH(HOTLOOP_I64));
  hotloop_tensor *later = apply("cast", OF(ids), WITH(HOTLOOP_BOOL)), *one = apply("max", OF(ids), NONE);
  HOLDS(apply("attention", OF(q, v, v), NONE), 7, 7, 7);
  HOLDS(apply("causal_attention", OF(q, v, v), NONE), 3, 4.5, 7);
  HOLDS(apply("attention causal window offset", OF(q, v, v, one), WITH(2)), 4.5, 9, 12);
  HOLDS(apply("attention documents", OF(q, v, v, ids), NONE), 3, 9, 9);
  HOLDS(apply("attention causal padding", OF(q, v, v, later), NONE), 0, 6, 9);
  HOLDS(apply("attention mask bias", OF(q, v, v, later, floats(SHAPE(3), WITH(0, log(2), 0))), NONE), 8, 8, 8);
  HOLDS(apply("attention scale soft_cap", OF(v, v, v), WITH(100, 1)), 7, 7, 7);
  HOLDS(apply("attention dropout", OF(q, v, v), WITH(1)), 0, 0, 0);
  INVALID(hotloop_apply("attention casual", OF(q, v, v), NONE, &result), "\"casual\" is no option");
  INVALID(hotloop_apply("attention window", OF(q, v, v), NONE, &result), "no number for window");
  INVALID(hotloop_apply("attention", OF(q, v, v, ids), NONE, &result), "no use for 1 tensor(s)");

  hotloop_tensor *x = floats(SHAPE(1, 4), WITH(1, 0, 0, 2));
  HOLDS(apply("rotary", OF(x, one), WITH(4)), cos(1), -2 * sin(0.5), sin(1), 2 * cos(0.5));
  HOLDS(apply("rotary width", OF(x, one), WITH(4, 2)), cos(1), sin(1), 0, 2);
  HOLDS(apply("rotary interleaved", OF(x, one, floats(SHAPE(2), WITH(2, 3))), NONE), cos(2), sin(2), -2 * sin(3), 2 * cos(3));
}

static void operations_give_known_values(void) {
  hotloop_tensor *x = floats(SHAPE(2, 2), WITH(1, -2, 3, 4)), *result, *turned = apply("transpose", OF(x), WITH(0, -1));
  hotloop_tensor_info info;
  OK(hotloop_tensor_describe(turned, &info));
  EXPECT(info.device == 0 && info.dtype == HOTLOOP_F32 && info.rank == 2 && info.shape[1] == 2 && info.strides[1] == 2);
  HOLDS(turned, 1, 3, -2, 4);
  HOLDS(apply("relu", OF(x), NONE), 1, 0, 3, 4);
  HOLDS(apply("matmul", OF(x, x), NONE), -5, -10, 15, 10);
  HOLDS(apply("sub", OF(x, turned), NONE), 0, -5, 5, 0);
  HOLDS(apply("pow", OF(x), WITH(2)), 1, 4, 9, 16);
  HOLDS(apply("sum_over", OF(x), WITH(0)), 4, 2);
  HOLDS(apply("argmax", OF(x), WITH(-1)), 0, 1);
  HOLDS(apply("clamp", OF(x), WITH(-1, 3.5)), 1, -1, 3, 3.5);
  HOLDS(apply("slice", OF(x), WITH(1, 1, 2)), -2, 4);
  HOLDS(apply("concat", OF(x, turned), WITH(1)), 1, -2, 1, 3, 3, 4, -2, 4);
  HOLDS(apply("select", OF(apply("gt", OF(x), WITH(2)), turned, x), NONE), 1, -2, -2, 4);
  HOLDS(apply("linear", OF(x, x, floats(SHAPE(2), WITH(10, 20))), NONE), 15, 15, 5, 45);
  hotloop_tensor *image = apply("reshape", OF(x), WITH(1, 1, 2, 2));
  HOLDS(apply("conv2d", OF(image, image), WITH(1, 0, 1, 1)), 30);
  HOLDS(apply("upsample_nearest2d", OF(apply("slice", OF(image), WITH(2, 0, 1))), WITH(2)), 1, 1, -2, -2, 1, 1, -2, -2);
  HOLDS(apply("pad", OF(apply("flip", OF(x), WITH(1))), WITH(0, 0, 1, 7)), -2, 1, 4, 3, 7, 7);
  HOLDS(apply("huber_loss", OF(x, turned), WITH(1)), 2.25);
  HOLDS(apply("one_hot", OF(apply("arange", NONE, WITH(2))), WITH(3, HOTLOOP_F32)), 1, 0, 0, 0, 1, 0);
  result = x;
  OK(hotloop_apply("leaky_relu", &result, 1, WITH(0.5), &result));
  HOLDS(result, 1, -1, 3, 4);
  HOLDS(apply("avg_pool2d", OF(image), WITH(2, 2, 0)), 1.5);
  HOLDS(apply("cross_entropy", OF(apply("full", NONE, WITH(7, 2, 4)), apply("arange", NONE, WITH(2))), WITH(0, 0)), log(4));
  OK(hotloop_tensor_describe(apply("add", OF(apply("arange", NONE, WITH(2))), WITH(1)), &info));
  EXPECT(info.dtype == HOTLOOP_I64);

  hotloop_read *read;
  int32_t whole[4];
  OK(hotloop_read_start(turned, HOTLOOP_I32, &read));
  for (bool ready = false; !ready;) OK(hotloop_read_is_ready(read, &ready));
  INVALID(hotloop_read_wait(read, whole, 4), "16 bytes, not 4");
  OK(hotloop_read_wait(read, whole, sizeof whole));
  EXPECT(whole[1] == 3 && whole[2] == -2);

  INVALID(hotloop_apply("relu", OF(x, x), NONE, &result), "no operation \"relu\" of 2 tensor(s)");
  INVALID(hotloop_apply("reshape", OF(x), WITH(1.5), &result), "1.5 is not a whole number");
  INVALID(hotloop_apply("reshape", OF(x), WITH(NAN), &result), "not a whole number");
  INVALID(hotloop_apply("matmul", OF(x, floats(SHAPE(1, 1), WITH(1))), NONE, &result), "cannot multiply");
  INVALID(hotloop_tensor_create(HOTLOOP_F32, SHAPE(3), whole, 8, &result), "12 bytes, not 8");
  INVALID(hotloop_tensor_create(HOTLOOP_F32, SHAPE(SIZE_MAX, 2), whole, 8, &result), "too large");
  INVALID(hotloop_tensor_create(99, SHAPE(2), whole, 8, &result), "99 is no type");
  FAILS(hotloop_apply("cross_entropy", OF(x, apply("add", OF(apply("arange", NONE, WITH(2))), WITH(8))), NONE, &result),
        HOTLOOP_STATUS_DATA, "label");
}

static void every_kind_of_layer_runs(void) {
  struct {
    const char *kind;
    hotloop_setting *settings;
    size_t count;
    hotloop_tensor *input;
    size_t last_size;
  } cases[] = {
      {"linear", SETTINGS({"inputs", 4}, {"outputs", 3}, {"bias", 0}), apply("full", NONE, WITH(1, 2, 4)), 3},
      {"conv2d", SETTINGS({"inputs", 1}, {"outputs", 2}, {"kernel", 3}, {"stride", 2}), apply("full", NONE, WITH(1, 1, 1, 7, 7)), 3},
      {"conv_transpose2d", SETTINGS({"inputs", 1}, {"outputs", 2}, {"kernel", 3}, {"stride", 2}, {"output_padding", 1}),
       apply("full", NONE, WITH(1, 1, 1, 2, 2)), 6},
      {"group_norm", SETTINGS({"groups", 2}, {"channels", 4}), apply("full", NONE, WITH(1, 2, 4, 3)), 3},
      {"embedding", SETTINGS({"count", 5}, {"width", 6}), apply("arange", NONE, WITH(5)), 6},
      {"layer_norm", SETTINGS({"width", 4}), apply("normal", NONE, WITH(0, 1, 2, 4)), 4},
      {"rms_norm", SETTINGS({"width", 4}, {"epsilon", 0.1}), apply("uniform", NONE, WITH(0, 1, 2, 4)), 4},
      {"batch_norm2d", SETTINGS({"channels", 2}), apply("full", NONE, WITH(1, 3, 2, 5, 5)), 5},
      {"batch_norm1d", SETTINGS({"channels", 2}), apply("full", NONE, WITH(1, 3, 2)), 2},
      {"batch_norm3d", SETTINGS({"channels", 2}, {"momentum", 0.5}), apply("full", NONE, WITH(1, 1, 2, 2, 3, 4)), 4},
      {"lstm", SETTINGS({"inputs", 4}, {"outputs", 8}), apply("full", NONE, WITH(1, 2, 3, 4)), 8},
      {"gru", SETTINGS({"inputs", 4}, {"outputs", 8}, {"layers", 2}, {"bidirectional", 1}), apply("full", NONE, WITH(1, 2, 3, 4)), 16},
  };
  hotloop_params *params;
  hotloop_layer *layer;
  hotloop_tensor *output;
  hotloop_tensor_info info;
  OK(hotloop_params_create(HOTLOOP_F32, &params));
  for (size_t index = 0; index < COUNT(cases); index++) {
    OK(hotloop_layer_create(params, cases[index].kind, cases[index].kind, cases[index].settings, cases[index].count, &layer));
    OK(hotloop_layer_forward(layer, cases[index].input, &output));
    OK(hotloop_tensor_describe(output, &info));
    EXPECT(info.shape[info.rank - 1] == cases[index].last_size);
  }
  INVALID(hotloop_params_get(params, "linear.bias", &output), "no parameter");
  INVALID(hotloop_layer_create(params, "a", "linear", SETTINGS({"inputs", 4}), &layer), "\"outputs\" is missing");
  INVALID(hotloop_layer_create(params, "a", "linear", SETTINGS({"input", 4}), &layer), "\"input\" is no setting");
  INVALID(hotloop_layer_create(params, "a", "dense", NONE, &layer), "no kind of layer");
}

// One weight w, whose loss is the mean of w times the input.
typedef struct {
  hotloop_params *params;
  hotloop_optimizer *sgd;
  hotloop_step *step;
  hotloop_tensor *kept;
  int recordings, status;
} Line;

static int descend(void *context, hotloop_tensor *const *inputs, hotloop_tensor **outputs) {
  Line *line = context;
  hotloop_gradients *gradients;
  line->recordings++;
  if (line->status) return line->status == -1 ? (int)hotloop_backward(NULL, &gradients) : line->status;
  INVALID(hotloop_step_run(line->step, inputs, outputs), "in use");
  line->kept = outputs[0] = apply("mean", OF(apply("mul", OF(inputs[0], value_of(line->params, "w")), NONE)), NONE);
  OK(hotloop_backward(outputs[0], &gradients));
  return hotloop_optimizer_update(line->sgd, gradients);
}

static void make_line(Line *line, double weight) {
  *line = (Line){0};
  OK(hotloop_params_create(HOTLOOP_F32, &line->params));
  OK(hotloop_params_add(line->params, "w", floats(SHAPE(1), WITH(weight))));
  OK(hotloop_optimizer_create(line->params, "sgd", SETTINGS({"lr", 0.5}), &line->sgd));
  OK(hotloop_step_create(descend, line, 1, 1, &line->step));
}

static hotloop_tensor *run_line(Line *line, double input) {
  hotloop_tensor *x = floats(SHAPE(1), WITH(input)), *loss;
  OK(hotloop_step_run(line->step, &x, &loss));
  return loss;
}

static void groups_have_their_settings_and_frozen_weights_stay(void) {
  const char *names[] = {"body.weight", "body.bias", "head.weight", "head.bias"};
  hotloop_params *params;
  hotloop_optimizer *sgd;
  hotloop_gradients *gradients;
  OK(hotloop_params_create(HOTLOOP_F32, &params));
  for (size_t index = 0; index < COUNT(names); index++) OK(hotloop_params_add(params, names[index], floats(SHAPE(1), WITH(2))));
  hotloop_param_group groups[] = {{"*.bias", SETTINGS({"weight_decay", 0})}, {"head.*", SETTINGS({"lr", 0.25})}, {"neck.*", NONE}};
  INVALID(hotloop_optimizer_create_with_groups(params, "sgd", NONE, groups, 3, &sgd), "no parameter's name fits \"neck.*\"");
  OK(hotloop_optimizer_create_with_groups(params, "sgd", SETTINGS({"lr", 0.5}, {"weight_decay", 0.5}), groups, 2, &sgd));
  INVALID(hotloop_params_set_frozen(params, "body", true), "no parameter's name fits");
  for (int is_frozen = 1; is_frozen >= 0; is_frozen--) {
    OK(hotloop_params_set_frozen(params, "body.*", is_frozen));
    hotloop_tensor *all[COUNT(names)];
    for (size_t index = 0; index < COUNT(names); index++) all[index] = value_of(params, names[index]);
    hotloop_tensor *joined = apply("concat", all, COUNT(all), WITH(0));
    if (!is_frozen) HOLDS(joined, 2, 2, 1.5, 1.5);
    OK(hotloop_backward(apply("sum", OF(joined), NONE), &gradients));
    OK(hotloop_optimizer_update(sgd, gradients));
  }
  HOLDS(value_of(params, "body.weight"), 1);
}

static void bf16_state_keeps_no_master(void) {
  hotloop_params *params;
  INVALID(hotloop_params_create_named("fp4", "f32", &params), "the precision is f32, bf16 or fp8");
  INVALID(hotloop_params_create_named("fp8", "fp8", &params), "the state is f32 or bf16");
  for (int is_narrow = 0; is_narrow < 2; is_narrow++) {
    OK(hotloop_params_create_named("fp8", is_narrow ? "bf16" : "f32", &params));
    OK(hotloop_params_add(params, "weight", floats(SHAPE(1, 1), WITH(1025))));
    OK(hotloop_params_save(params, "state.safetensors"));
    OK(hotloop_params_create(HOTLOOP_F32, &params));
    OK(hotloop_params_add(params, "weight", floats(SHAPE(1, 1), WITH(0))));
    OK(hotloop_params_load(params, "state.safetensors"));
    HOLDS(value_of(params, "weight"), is_narrow ? 1024 : 1025);
  }
  remove("state.safetensors");
}

static void a_base_is_stored_as_asked(void) {
  hotloop_params *params, *base;
  OK(hotloop_params_create(HOTLOOP_F32, &params));
  INVALID(hotloop_params_as_base(params, "int8", &base), "the storage is precision, bf16, fp8 or nf4");
  OK(hotloop_params_as_base(params, "fp8", &base));
  OK(hotloop_params_add(base, "weight", floats(SHAPE(1, 2), WITH(448, 100))));
  HOLDS(value_of(params, "weight"), 448, 96);
  OK(hotloop_worker_set_mode("fp8", false));

  hotloop_params *source, *loading;
  hotloop_layer *layer;
  OK(hotloop_params_create(HOTLOOP_F32, &source));
  OK(hotloop_params_add(source, "a.weight", floats(SHAPE(1, 2), WITH(448, 100))));
  OK(hotloop_params_add(source, "a.bias", floats(SHAPE(1), WITH(3))));
  OK(hotloop_params_save(source, "base.safetensors"));
  OK(hotloop_params_starting_from(base, "base.safetensors", &loading));
  OK(hotloop_layer_create(loading, "a", "linear", SETTINGS({"inputs", 2}, {"outputs", 1}), &layer));
  HOLDS(value_of(params, "a.weight"), 448, 96);
  HOLDS(value_of(params, "a.bias"), 3);
  remove("base.safetensors");
}

enum { MANY_INPUTS = 40 };

static int add_all(void *context, hotloop_tensor *const *inputs, hotloop_tensor **outputs) {
  (void)context;
  outputs[0] = inputs[0];
  for (int index = 1; index < MANY_INPUTS; index++) outputs[0] = apply("add", OF(outputs[0], inputs[index]), NONE);
  return 0;
}

static void a_step_takes_many_inputs(void) {
  hotloop_step *step;
  hotloop_tensor *inputs[MANY_INPUTS], *sum;
  OK(hotloop_step_create(add_all, NULL, MANY_INPUTS, 1, &step));
  for (int index = 0; index < MANY_INPUTS; index++) inputs[index] = floats(SHAPE(1), WITH(index));
  size_t bytes = 1, unfitted_bytes = 2;
  OK(hotloop_step_memory(step, inputs, &bytes, &unfitted_bytes));
  EXPECT(bytes == unfitted_bytes);
  OK(hotloop_step_run(step, inputs, &sum));
  HOLDS(sum, MANY_INPUTS * (MANY_INPUTS - 1) / 2);
}

static void steps_are_recorded_once_and_adopt_snapshots(void) {
  Line line, other;
  hotloop_snapshot *snapshot;
  hotloop_gradients *gradients;
  hotloop_tensor *x = apply("tracked", OF(floats(SHAPE(1), WITH(3))), NONE), *result;
  OK(hotloop_backward(apply("sum", OF(apply("square", OF(x), NONE)), NONE), &gradients));
  OK(hotloop_gradients_of(gradients, x, &result));
  HOLDS(result, 6);

  make_line(&line, 10);
  OK(hotloop_step_check_every(line.step, 0));
  line.status = 77;
  INVALID(hotloop_step_run(line.step, &x, &result), "returned 77");
  line.status = -1;
  INVALID(hotloop_step_run(line.step, &x, &result), "hotloop_backward: the tensor is null");
  line.status = line.recordings = 0;
  HOLDS(run_line(&line, 2), 20);
  INVALID(hotloop_release(line.kept), "cannot be released");
  OK(hotloop_optimizer_set_lr(line.sgd, 1));
  HOLDS(run_line(&line, 2), 18);
  OK(hotloop_params_snapshot(line.params, &snapshot));
  OK(hotloop_params_set(line.params, "w", x));
  HOLDS(run_line(&line, 1), 3);

  // The gradients 4 and 0 average to 2.
  for (int input = 4; input >= 0; input -= 4) {
    OK(hotloop_backward(apply("mean", OF(apply("mul", OF(value_of(line.params, "w")), WITH(input))), NONE), &gradients));
    OK((input ? hotloop_optimizer_accumulate : hotloop_optimizer_update)(line.sgd, gradients));
  }
  HOLDS(value_of(line.params, "w"), 0);

  OK(hotloop_worker_set_device(1));
  make_line(&other, 0);
  OK(hotloop_step_check_every(other.step, 0));
  HOLDS(run_line(&other, 1), 0);
  OK(hotloop_params_adopt(other.params, snapshot));
  HOLDS(run_line(&other, 1), 7);
  EXPECT(line.recordings == 1 && other.recordings == 1);
  OK(hotloop_worker_set_device(0));
}

static int scale(void *factor, hotloop_tensor *const *inputs, hotloop_tensor **outputs) {
  return hotloop_apply("mul", inputs, 1, factor, 1, outputs);
}

static void a_step_checks_its_function_as_often_as_it_is_told(void) {
  Line line;
  make_line(&line, 10);
  OK(hotloop_step_check_every(line.step, 1));
  for (int run = 0; run < 4; run++) HOLDS(run_line(&line, 2), 20 - 2 * run);
  EXPECT(line.recordings >= 4);
  INVALID(hotloop_release(line.kept), "cannot be released");

  double factor = 2;
  hotloop_step *step;
  hotloop_tensor *x = floats(SHAPE(1), WITH(3)), *result;
  OK(hotloop_step_create(scale, &factor, 1, 1, &step));
  OK(hotloop_step_check_every(step, 0));
  for (; factor < 9; factor++) {
    OK(hotloop_step_run(step, &x, &result));
    HOLDS(result, 6);
  }
  OK(hotloop_step_check_every(step, 1));
  INVALID(hotloop_step_run(step, &x, &result), "no longer does what was recorded");
}

static int look_up(void *table, hotloop_tensor *const *inputs, hotloop_tensor **outputs) {
  return hotloop_apply("gather_rows", OF(table, inputs[0]), NONE, outputs);
}

static void errors_of_kernels_and_of_a_steps_function_name_the_c_functions(void) {
  hotloop_step *step;
  hotloop_tensor *table = floats(SHAPE(1), WITH(3)), *indices = apply("arange", NONE, WITH(2)), *result;
  float values[2];
  OK(hotloop_worker_set_sync_flag(false));
  OK(hotloop_step_create(look_up, table, 1, 1, &step));
  INVALID(hotloop_step_run(step, &table, &result), "hotloop_step_run: hotloop_apply: ");
  OK(hotloop_step_run(step, &indices, &result));
  FAILS(hotloop_tensor_read(result, HOTLOOP_F32, values, sizeof values), HOTLOOP_STATUS_DATA, "index 1");
  OK(hotloop_worker_set_sync_flag(true));
}

static int train_rank(void *failing, size_t rank, size_t ranks) {
  Line line;
  int32_t device;
  OK(hotloop_worker_device(&device));
  EXPECT(ranks == 2 && (size_t)device == rank);
  hotloop_tensor *sum, *own = floats(SHAPE(1), WITH(rank + 1));
  if (failing) return rank == 1 ? 99 : (int)hotloop_apply("all_sum", OF(own), NONE, &sum);
  HOLDS(apply("all_sum", OF(own), NONE), 3);
  make_line(&line, 10 + 5 * rank);
  run_line(&line, 2 + 4 * rank);
  HOLDS(value_of(line.params, "w"), 8);
  return 0;
}

static int train_shard(void *left, size_t rank, size_t ranks) {
  hotloop_params *params;
  hotloop_optimizer *sgd;
  hotloop_gradients *gradients;
  (void)ranks;
  OK(hotloop_params_create(HOTLOOP_F32, &params));
  INVALID(hotloop_params_with_sharding(params, "zero", &params), "the sharding is none, state or all");
  OK(hotloop_params_with_sharding(params, "all", &params));
  OK(hotloop_params_add(params, "w", apply("full", NONE, WITH(10 + rank, 256, 256))));
  OK(hotloop_optimizer_create(params, "sgd", SETTINGS({"lr", 1}), &sgd));
  hotloop_tensor *product = apply("mul", OF(value_of(params, "w"), floats(SHAPE(1), WITH(2 + 4 * rank))), NONE);
  OK(hotloop_backward(apply("mean", OF(apply("mul", OF(product, floats(SHAPE(1), WITH(65536))), NONE)), NONE), &gradients));
  OK(hotloop_optimizer_update(sgd, gradients));
  HOLDS(apply("mean", OF(value_of(params, "w")), NONE), 6);
  if (rank == 0) *(hotloop_params **)left = params;
  return 0;
}

static void ranks_train_shards_that_are_of_no_use_alone(void) {
  hotloop_params *left;
  OK(hotloop_parallel_run(train_shard, &left, LIST(int32_t, 0, 1), NONE));
  INVALID(hotloop_params_save(left, "shard.safetensors"), "these weights are sharded");
}

static void ranks_average_their_gradients_and_fail_together(void) {
  OK(hotloop_parallel_run(train_rank, NULL, LIST(int32_t, 0, 1), SETTINGS({"seed", 1})));
  INVALID(hotloop_parallel_run(train_rank, "failing", LIST(int32_t, 0, 1), NONE), "returned 99");
  INVALID(hotloop_parallel_run(train_rank, NULL, LIST(int32_t, 0, 1), SETTINGS({"time_limit", -1})), "time_limit");
}

static void matrices_multiply_as_dense_ones(void) {
  hotloop_matrix *matrix;
  hotloop_tensor *dense = floats(SHAPE(3, 2), WITH(1, 2, 3, 4, 5, 6)), *result;
  OK(hotloop_matrix_split(dense, (int32_t[]){0, 1}, WITH(1, 2), &matrix));
  OK(hotloop_matrix_linear(matrix, floats(SHAPE(1, 2), WITH(1, 10)), &result));
  HOLDS(result, 21, 43, 65);
  OK(hotloop_matrix_dense(matrix, &result));
  HOLDS(result, 1, 2, 3, 4, 5, 6);
  INVALID(hotloop_matrix_split(dense, (int32_t[]){0, 1}, WITH(1, -2), &matrix), "weight");

  dense = apply("cast", OF(floats(SHAPE(2, 4), WITH(1, -5, 3, 2, 8, 0, 1, 4))), WITH(HOTLOOP_BF16));
  EXPECT(hotloop_matrix_sparse(dense, &matrix) != HOTLOOP_STATUS_OK);
  OK(hotloop_matrix_sparse(apply("prune_strips", OF(dense), NONE), &matrix));
  OK(hotloop_matrix_linear(matrix, apply("cast", OF(floats(SHAPE(1, 4), WITH(1, 2, 3, 4))), WITH(HOTLOOP_BF16)), &result));
  HOLDS(result, -1, 24);
  OK(hotloop_matrix_dense(matrix, &result));
  HOLDS(result, 0, -5, 3, 0, 8, 0, 0, 4);
}

static void count_call(void *calls) { ++*(int *)calls; }

static void memory_is_shared_in_both_directions(void) {
  hotloop_stream *stream, *other;
  hotloop_tensor *wrapped, *back;
  struct DLManagedTensorVersioned *managed;
  float *memory;
  void *address, *native;
  int calls = 0;
  OK(hotloop_stream_create(0, 0, &other));
  OK(hotloop_worker_set_stream(other));
  OK(hotloop_worker_stream(&stream));
  OK(hotloop_stream_native(stream, &native));
  OK(hotloop_allocate(stream, 5 * sizeof(float), (void **)&memory));
  OK(hotloop_upload(stream, memory, (float[]){0, 1, 2, 3, 4}, 5 * sizeof(float)));
  INVALID(hotloop_tensor_wrap(HOTLOOP_F32, (size_t[]){1}, NULL, 1, (char *)memory + 1, count_call, &calls, &wrapped), "aligned");
  OK(hotloop_tensor_wrap(HOTLOOP_F32, (size_t[]){2, 2}, SHAPE(1, 2), memory + 1, count_call, &calls, &wrapped));
  HOLDS(wrapped, 1, 3, 2, 4);

  OK(hotloop_tensor_to_dlpack(wrapped, native, &managed));
  OK(hotloop_release(wrapped));
  OK(hotloop_tensor_from_dlpack(managed, native, &back));
  OK(hotloop_tensor_data(back, &address));
  EXPECT(address == memory + 1 && calls == 0);
  OK(hotloop_fill(stream, address, 1, (float[]){9}, sizeof(float)));
  HOLDS(back, 9, 3, 2, 4);
  OK(hotloop_release(back));
  // Once for each of the two loans.
  OK(hotloop_stream_synchronize(stream));
  OK(hotloop_stream_synchronize(stream));
  EXPECT(calls == 1);
  OK(hotloop_free(stream, memory));

  INVALID(hotloop_tensor_from_dlpack((void *)(uint32_t[]){2, 0}, NULL, &back), "DLPack 2.0");
  EXPECT((hotloop_stream_cublas(stream, &address) == HOTLOOP_STATUS_OK) == !on_cpu);
  EXPECT((hotloop_stream_wrap(0, native, &other) == HOTLOOP_STATUS_OK) == !on_cpu);
}

static void bad_handles_give_a_status(void) {
  Line line;
  hotloop_stream *stream;
  hotloop_tensor *x = floats(SHAPE(1), WITH(1)), *freed = floats(SHAPE(1), WITH(1)), *tensor;
  make_line(&line, 1);
  OK(hotloop_stream_create(0, 0, &stream));
  OK(hotloop_release(freed));
  void *bad[] = {NULL, freed, stream, &line}, *any = NULL;
  for (size_t index = 0; index < COUNT(bad); index++) {
    void *handle = bad[index], *out = &any;
#define REFUSED(call) INVALID(call, handle ? "is no " : "is null")
    REFUSED(hotloop_tensor_describe(handle, &(hotloop_tensor_info){0}));
    REFUSED(hotloop_tensor_read(handle, HOTLOOP_F32, out, 4));
    REFUSED(hotloop_tensor_data(handle, out));
    REFUSED(hotloop_tensor_to_dlpack(handle, NULL, out));
    REFUSED(hotloop_read_start(handle, HOTLOOP_F32, out));
    REFUSED(hotloop_read_is_ready(handle, out));
    REFUSED(hotloop_read_wait(handle, out, 4));
    REFUSED(hotloop_apply("add", OF(x, handle), NONE, out));
    REFUSED(hotloop_backward(handle, out));
    REFUSED(hotloop_gradients_of(handle, x, out));
    REFUSED(hotloop_params_add(handle, "a", x));
    REFUSED(hotloop_params_add(line.params, "a", handle));
    REFUSED(hotloop_params_get(handle, "w", out));
    REFUSED(hotloop_params_set(line.params, "w", handle));
    REFUSED(hotloop_params_save(handle, "unused"));
    REFUSED(hotloop_params_load(handle, "unused"));
    REFUSED(hotloop_params_snapshot(handle, out));
    REFUSED(hotloop_params_adopt(line.params, handle));
    REFUSED(hotloop_layer_create(handle, "a", "dropout", NONE, out));
    REFUSED(hotloop_layer_forward(handle, x, out));
    REFUSED(hotloop_matrix_split(handle, (int32_t[]){0}, NULL, 1, out));
    REFUSED(hotloop_matrix_sparse(handle, out));
    REFUSED(hotloop_matrix_linear(handle, x, out));
    REFUSED(hotloop_matrix_dense(handle, out));
    REFUSED(hotloop_optimizer_create(handle, "sgd", NONE, out));
    REFUSED(hotloop_optimizer_update(line.sgd, handle));
    REFUSED(hotloop_optimizer_accumulate(handle, handle));
    REFUSED(hotloop_optimizer_set_lr(handle, 1));
    REFUSED(hotloop_step_run(handle, &x, out));
    REFUSED(hotloop_step_check_every(handle, 1));
    REFUSED(hotloop_step_run(line.step, (hotloop_tensor *[]){handle}, out));
    REFUSED(hotloop_run_start(handle, "unused", NONE, out));
    REFUSED(hotloop_run_next(handle, out));
    REFUSED(hotloop_run_log(handle, "loss", x));
    REFUSED(hotloop_run_finish(handle));
    EXPECT(any == NULL && (hotloop_release(handle) == HOTLOOP_STATUS_OK) == !handle);
  }
  INVALID(hotloop_layer_forward((void *)x, x, &tensor), "is no layer");
  INVALID(hotloop_worker_set_stream((void *)x), "is no stream");
  INVALID(hotloop_apply(NULL, OF(x), NONE, &tensor), "name is null");
  INVALID(hotloop_apply("relu", NULL, 1, NONE, &tensor), "tensors is null");
  INVALID(hotloop_apply("relu", OF(x), NONE, NULL), "result is null");
  INVALID(hotloop_step_run(line.step, &x, NULL), "outputs is null");
  INVALID(hotloop_step_create(NULL, NULL, 1, 1, &line.step), "function is null");
  INVALID(hotloop_step_create(descend, NULL, (size_t)-1, 1, &line.step), "at most 65536 inputs");
  INVALID(hotloop_tensor_from_dlpack(NULL, NULL, &tensor), "is null");
  INVALID(hotloop_tensor_wrap(HOTLOOP_F32, (size_t[]){1}, NULL, 1, NULL, NULL, NULL, &tensor), "is null");
  INVALID(hotloop_worker_bind_with(0, SETTINGS({NULL, 1})), "name is null");
  INVALID(hotloop_worker_set_mode("fast", true), "no mode");
}

static int threads(void) {
  int count = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
  closedir(tasks);
  return count;
}

static hotloop_status large_sum(void) {
  hotloop_tensor *ones;
  hotloop_status status = hotloop_apply("full", NONE, WITH(1, 1 << 17), &ones);
  if (!status) HOLDS(apply("sum", OF(ones), NONE), 1 << 17);
  return status;
}

static void inline_starts_no_thread_and_works_after_a_fork(void) {
  int before = threads(), status;
  OK(hotloop_worker_bind_with(0, SETTINGS({"cpu_threads", 0})));
  OK(hotloop_worker_set_sync_flag(false));
  OK(large_sum());
  EXPECT(threads() == before);
  OK(hotloop_worker_unbind());
  OK(large_sum());
  EXPECT(threads() > before);

  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    EXPECT(large_sum() == HOTLOOP_STATUS_UNAVAILABLE && is_error_of("hotloop_apply", hotloop_last_error(), "fork"));
    OK(hotloop_worker_bind_with(0, SETTINGS({"cpu_threads", 0})));
    OK(large_sum());
    OK(hotloop_worker_bind_with(0, SETTINGS({"cpu_threads", 2})));
    OK(large_sum());
    _exit(0);
  }
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
  const char *backend;
  unsigned major, minor, patch;
  EXPECT(sscanf(hotloop_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
  OK(hotloop_device_backend(0, &backend));
  on_cpu = strcmp(backend, "CPU") == 0;
  if (on_cpu) inline_starts_no_thread_and_works_after_a_fork();
  operations_give_known_values();
  operations_along_an_axis();
  attention_and_rotary_take_options();
  every_kind_of_layer_runs();
  steps_are_recorded_once_and_adopt_snapshots();
  groups_have_their_settings_and_frozen_weights_stay();
  bf16_state_keeps_no_master();
  a_base_is_stored_as_asked();
  a_step_takes_many_inputs();
  a_step_checks_its_function_as_often_as_it_is_told();
  errors_of_kernels_and_of_a_steps_function_name_the_c_functions();
  ranks_average_their_gradients_and_fail_together();
  ranks_train_shards_that_are_of_no_use_alone();
  matrices_multiply_as_dense_ones();
  memory_is_shared_in_both_directions();
  bad_handles_give_a_status();
  // The handles that are left show that a program may exit with them.
  return 0;
}
