// A Vulkan driver that hands everything to lavapipe, but loses the device when a test says where.
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { DEVICE_LOST = -4 };
typedef void *Lookup(void *, const char *);
typedef int Call(void *, void *, void *, void *, void *);

int lose_in_submit, lose_in_poll;
static int lost;
static Lookup *device_lookup;
static Call *submit, *counter, *status;

static void *lavapipe(const char *name) { return dlsym(dlopen("libvulkan_lvp.so", RTLD_NOW), name); }

#define FAILING(call, when) \
  static int failing_##call(void *a, void *b, void *c, void *d, void *e) { \
    return (lost |= when) ? DEVICE_LOST : call(a, b, c, d, e); \
  }
FAILING(submit, lose_in_submit)
FAILING(counter, lose_in_poll)
FAILING(status, lose_in_poll)

void recover(void) { lost = lose_in_submit = lose_in_poll = 0; }

static void *lookup(void *device, const char *name) {
  void *found = device_lookup(device, name);
  if (!found) return NULL;
  if (!strcmp(name, "vkQueueSubmit")) return submit = found, failing_submit;
  if (strstr(name, "vkGetSemaphoreCounterValue")) return counter = found, failing_counter;
  if (!strcmp(name, "vkGetFenceStatus")) return status = found, failing_status;
  return found;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
  void *found = ((Lookup *)lavapipe(__func__))(instance, name);
  return strcmp(name, "vkGetDeviceProcAddr") ? found : (device_lookup = found, lookup);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) { return ((int (*)(void *))lavapipe(__func__))(version); }
