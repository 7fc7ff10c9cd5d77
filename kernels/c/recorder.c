// Records wgpu command buffers in one native call, so that a thread can do it without Python's lock.
#include <stddef.h>
#include <stdint.h>

// wgpu's functions, in the order in which runtime/wgpu/native.py lists them.
typedef struct {
  void *(*create_encoder)(void *device, const void *descriptor);
  void *(*begin_pass)(void *encoder, const void *descriptor);
  void (*set_pipeline)(void *pass, void *pipeline);
  void (*set_bind_group)(void *pass, uint32_t index, void *group, size_t offset_count, const uint32_t *offsets);
  void (*dispatch)(void *pass, uint32_t x, uint32_t y, uint32_t z);
  void (*end_pass)(void *pass);
  void *(*finish)(void *encoder, const void *descriptor);
  void (*release_pass)(void *pass);
  void (*release_encoder)(void *encoder);
} Wgpu;

typedef struct {
  void *pipeline, *bind_group;
  uintptr_t x, y;
} Dispatch;

EXPORT void record(const Wgpu *wgpu, void *device, const Dispatch *dispatches, int count, void **buffers, int copies) {
  for (int copy = 0; copy < copies; copy++) {
    void *encoder = wgpu->create_encoder(device, NULL), *pass = wgpu->begin_pass(encoder, NULL);
    for (const Dispatch *d = dispatches; d < dispatches + count; d++) {
      wgpu->set_pipeline(pass, d->pipeline);
      wgpu->set_bind_group(pass, 0, d->bind_group, 0, NULL);
      wgpu->dispatch(pass, d->x, d->y, 1);
    }
    wgpu->end_pass(pass);
    buffers[copy] = wgpu->finish(encoder, NULL);
    wgpu->release_pass(pass);
    wgpu->release_encoder(encoder);
  }
}
