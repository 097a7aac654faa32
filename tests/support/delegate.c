// An external delegate that stands in for an accelerator. It claims the fully connected ops and
// writes 1 to all of their outputs. With the option takes=none, it claims nothing.
// Only the leading fields of TFLite's C structs are declared. They are part of its stable ABI.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { FULLY_CONNECTED = 9 };

typedef struct { int size; int data[]; } Ints;
typedef struct { Ints *inputs, *outputs; } Node;
typedef struct { int type; float *data; Ints *dims; char rest[88]; } Tensor;
typedef struct Context Context;
typedef struct {
  void *init, *free, *prepare;
  int (*invoke)(Context *, Node *);
  void *profiling_string;
  int32_t builtin_code;
  const char *custom_name;
  int version;
  void *later_fields[8];
} Registration;
typedef struct Delegate {
  void *data;
  int (*prepare)(Context *, struct Delegate *);
  void *later_fields[8];
} Delegate;
struct Context {
  size_t tensors_size;
  int (*get_execution_plan)(Context *, Ints **);
  Tensor *tensors;
  void *impl, *resize_tensor, *report_error, *add_tensors;
  int (*get_node_and_registration)(Context *, int, Node **, Registration **);
  int (*replace_nodes)(Context *, Registration, const Ints *, Delegate *);
};

static int invoke(Context *context, Node *node) {
  Tensor *output = &context->tensors[node->outputs->data[0]];
  int count = 1;
  for (int axis = 0; axis < output->dims->size; axis++) count *= output->dims->data[axis];
  for (int i = 0; i < count; i++) output->data[i] = 1;
  return 0;
}

static int prepare(Context *context, Delegate *delegate) {
  Ints *plan;
  context->get_execution_plan(context, &plan);
  Ints *claimed = calloc(plan->size + 1, sizeof(int));
  for (int i = 0; i < plan->size && !delegate->data; i++) {
    Node *node;
    Registration *op;
    context->get_node_and_registration(context, plan->data[i], &node, &op);
    if (op->builtin_code == FULLY_CONNECTED) claimed->data[claimed->size++] = plan->data[i];
  }
  Registration kernel = {.invoke = invoke, .custom_name = "ones", .version = 1};
  int status = context->replace_nodes(context, kernel, claimed, delegate);
  free(claimed);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count,
                                        void (*report)(const char *)) {
  if (count && (strcmp(keys[0], "takes") || strcmp(values[0], "none"))) {
    report("no such accelerator");
    return NULL;
  }
  Delegate *delegate = calloc(1, sizeof(Delegate));
  delegate->data = count ? delegate : NULL;
  delegate->prepare = prepare;
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
