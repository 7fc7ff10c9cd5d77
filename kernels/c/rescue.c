// Survives a panic of wgpu. It has no other way to say that a submit or a poll has found the device lost, and a panic
// ends the process. wgpu holds no lock by then, so it is safe to jump back over its frames.
#include <stdint.h>

typedef int64_t (*Function)(uintptr_t, uintptr_t, uintptr_t);

#ifdef _WIN32
#include <windows.h>

// A panic is thrown as C++ throws. Drivers throw too, and catch that themselves, so the thrower's module counts.
#define THROWN 0xE06D7363
// Not setjmp and longjmp, which unwind the stack. Rust answers that with an abort.
__attribute__((returns_twice)) VOID NTAPI RtlCaptureContext(CONTEXT *);
static DWORD landings;
static HMODULE wgpu;

static LONG CALLBACK thrown(EXCEPTION_POINTERS *pointers) {
  const EXCEPTION_RECORD *record = pointers->ExceptionRecord;
  if (record->ExceptionCode == THROWN && (HMODULE)record->ExceptionInformation[3] == wgpu && TlsGetValue(landings))
    RtlRestoreContext(TlsGetValue(landings), NULL);
  return EXCEPTION_CONTINUE_SEARCH;
}

EXPORT void install(const char *within_wgpu) {
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, within_wgpu, &wgpu);
  landings = TlsAlloc();
  AddVectoredExceptionHandler(1, thrown);
}

// Calls the function, and gives -1 if it panics.
EXPORT int64_t attempt(Function function, uintptr_t a, uintptr_t b, uintptr_t c) {
  CONTEXT landing;
  volatile int64_t result = -1;
  RtlCaptureContext(&landing);
  if (!TlsGetValue(landings)) {  // else this is the second return, after a panic
    TlsSetValue(landings, &landing);
    result = function(a, b, c);
  }
  TlsSetValue(landings, NULL);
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
