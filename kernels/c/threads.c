// What runtime.c needs of the system: threads, locks and a clock. It is put in front of that file.
#define STACK_BYTES (8 << 20)  // as Linux gives; macOS would give 512 KiB, and musl less
static void worker(int me), forget_workers(void);

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;
#define NEW_LOCK SRWLOCK_INIT
#define NEW_CONDITION CONDITION_VARIABLE_INIT
#define acquire AcquireSRWLockExclusive
#define release ReleaseSRWLockExclusive
#define wait_for(condition, lock) SleepConditionVariableSRW(condition, lock, INFINITE, 0)
#define wake_all WakeAllConditionVariable
#define give_way SwitchToThread

static double seconds(void) {
  LARGE_INTEGER now, rate;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&rate);
  return (double)now.QuadPart / rate.QuadPart;
}

static DWORD WINAPI enter(void *number) {
  worker((int)(size_t)number);
  return 0;
}

static int start_worker(size_t number) {
  HANDLE thread = CreateThread(NULL, STACK_BYTES, enter, (void *)number, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  if (thread) CloseHandle(thread);
  return thread != NULL;
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
#define NEW_LOCK PTHREAD_MUTEX_INITIALIZER
#define NEW_CONDITION PTHREAD_COND_INITIALIZER
#define acquire pthread_mutex_lock
#define release pthread_mutex_unlock
#define wait_for pthread_cond_wait
#define wake_all pthread_cond_broadcast
#define give_way sched_yield

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static void *enter(void *number) {
  worker((int)(size_t)number);
  return NULL;
}

static int start_worker(size_t number) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigset_t all, before;  // signals are for Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(&thread, &attributes, enter, (void *)number);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return !error;
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, forget_workers); }
#endif
