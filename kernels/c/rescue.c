// Survives a panic of wgpu. It has no other way to say that a submit or a poll has found the device lost, and a panic
// ends the process. wgpu holds no lock by then, so it is safe to jump back over its frames.
#include <stdint.h>

typedef int64_t (*Function)(uintptr_t, uintptr_t, uintptr_t);

#ifdef _WIN32
// A library is built without the system's headers, so these repeat what it needs of kernel32.
typedef struct {
  uint32_t code, flags;
  void *next, *address;
  uint32_t count;
  void *information[15];
} Exception;
typedef struct {
  _Alignas(16) char bytes[1232];  // on x86-64; Arm's is smaller
} Registers;
__attribute__((returns_twice)) void RtlCaptureContext(Registers *);
void RtlRestoreContext(Registers *, Exception *);  // unlike longjmp it does not unwind, which Rust answers with an abort
void *AddVectoredExceptionHandler(uint32_t first, int32_t (*handler)(Exception **));
void *RtlPcToFileHeader(const void *address, void **module);
uint32_t TlsAlloc(void);
void *TlsGetValue(uint32_t);
int TlsSetValue(uint32_t, void *);

static uint32_t landings;
static void *wgpu_module;

// A panic is thrown as C++ throws. Drivers throw too, and catch that themselves, so the thrower's module counts.
static int32_t thrown(Exception **exception) {
  if ((*exception)->code == 0xE06D7363 && (*exception)->information[3] == wgpu_module && TlsGetValue(landings))
    RtlRestoreContext(TlsGetValue(landings), 0);
  return 0;  // on to the other handlers
}

EXPORT void install(const char *within_wgpu) {
  RtlPcToFileHeader(within_wgpu, &wgpu_module);
  landings = TlsAlloc();
  AddVectoredExceptionHandler(1, thrown);
}

// Calls the function, and gives -1 if it panics.
EXPORT int64_t attempt(Function function, uintptr_t a, uintptr_t b, uintptr_t c) {
  Registers landing;
  volatile int64_t result = -1;
  RtlCaptureContext(&landing);
  if (!TlsGetValue(landings)) {  // else this is the second return, after a panic
    TlsSetValue(landings, &landing);
    result = function(a, b, c);
  }
  TlsSetValue(landings, 0);
  return result;
}

#else
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static pthread_key_t landings;
static struct sigaction earlier;
static sigset_t usual_mask;  // kept once, since sigsetjmp would need a system call each time

static void aborted(int number) {
  sigjmp_buf *landing = pthread_getspecific(landings);
  if (landing) {
    pthread_sigmask(SIG_SETMASK, &usual_mask, NULL);
    siglongjmp(*landing, 1);
  }
  sigaction(number, &earlier, NULL);  // any other abort takes its course
  raise(number);
}

EXPORT void install(const char *within_wgpu) {
  pthread_key_create(&landings, NULL);
  pthread_sigmask(SIG_SETMASK, NULL, &usual_mask);
  sigaction(SIGABRT, &(struct sigaction){.sa_handler = aborted}, &earlier);
}

// Calls the function, and gives -1 if it panics.
EXPORT int64_t attempt(Function function, uintptr_t a, uintptr_t b, uintptr_t c) {
  sigjmp_buf landing;
  volatile int64_t result = -1;
  if (!sigsetjmp(landing, 0)) {
    pthread_setspecific(landings, &landing);
    result = function(a, b, c);
  }
  pthread_setspecific(landings, NULL);
  return result;
}
#endif
