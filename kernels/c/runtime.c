// The worker threads, and the one call that runs a whole plan.
//
// Each thread first takes the tasks of its own share of a pack, so the same rows stay in the same core's cache from
// one pack to the next, and then helps with the others'. A pack is over when its tasks are done, whoever did them.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

typedef struct {
  void (*kernel)(void *const *slots, int task, void *scratch);
  void *const *slots;
  long long number;
} Task;

// The tasks of one kernel, or of a pack of kernels that do not depend on each other.
typedef struct {
  const Task *list;
  long long tasks;
} Pack;

typedef struct {
  _Alignas(64) atomic_int value;
} Counter;

typedef struct {
  const Pack *packs;
  int count, threads;
  Counter *counters;  // for each pack: the tasks done, then the tasks taken from each thread's share
  char *scratch;
  long long scratch_bytes;  // for each thread
  double *times;            // if wanted: when each pack starts, and when the last ends
} Job;

static pthread_mutex_t one_caller = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER, more_wanted = PTHREAD_COND_INITIALIZER;
static _Atomic(const Job *) current;
static atomic_int jobs_started, inside, sleepers, wanted_threads;
static int workers;

static void relax(int spins) {
  if (spins > 2000) sched_yield();  // whoever we wait for may need this core
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static void work(const Job *job, int me) {
  void *scratch = job->scratch + me * job->scratch_bytes;
  for (int p = 0; p < job->count; p++) {
    const Pack *pack = &job->packs[p];
    if (job->times && !me) job->times[p] = seconds();
    Counter *done = &job->counters[p * (job->threads + 1)], *taken = done + 1;
    // A lone task is the caller's: passing it between cores would cost more than it saves.
    const int shares = pack->tasks < job->threads ? pack->tasks : job->threads;
    int finished = 0;
    for (int hop = 0; hop < shares && me < shares; hop++) {
      const int share = (me + hop) % shares;
      const int first = pack->tasks * share / shares, size = pack->tasks * (share + 1) / shares - first;
      for (int next; atomic_load_explicit(&taken[share].value, memory_order_relaxed) < size &&
                     (next = atomic_fetch_add(&taken[share].value, 1)) < size;
           finished++) {
        const Task *task = &pack->list[first + next];
        task->kernel(task->slots, task->number, scratch);
      }
    }
    if (finished) atomic_fetch_add(&done->value, finished);
    for (int spins = 0; atomic_load(&done->value) < pack->tasks; spins += spins < 1 << 20) relax(spins);
  }
}

static void *worker(void *number) {
  const int me = (int)(size_t)number;
  for (int seen = 0;;) {
    if (me >= atomic_load(&wanted_threads)) {  // left over from a program with more threads
      pthread_mutex_lock(&sleep_lock);
      while (me >= atomic_load(&wanted_threads)) pthread_cond_wait(&more_wanted, &sleep_lock);
      pthread_mutex_unlock(&sleep_lock);
    }
    // A training loop comes back within microseconds; only an idle program puts its workers to sleep.
    const double patience = seconds() + 500e-6;
    for (int spins = 0; atomic_load(&jobs_started) == seen && seconds() < patience; spins++) relax(spins);
    if (atomic_load(&jobs_started) == seen) {
      pthread_mutex_lock(&sleep_lock);
      atomic_fetch_add(&sleepers, 1);
      while (atomic_load(&jobs_started) == seen) pthread_cond_wait(&wake, &sleep_lock);
      atomic_fetch_sub(&sleepers, 1);
      pthread_mutex_unlock(&sleep_lock);
    }
    seen = atomic_load(&jobs_started);
    atomic_fetch_add(&inside, 1);
    const Job *job = atomic_load(&current);
    if (job && me < job->threads) work(job, me);
    atomic_fetch_sub(&inside, 1);
  }
  return NULL;
}

// A forked child has none of the threads, and starts its own.
static void forget_workers(void) {
  one_caller = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  wake = more_wanted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
  current = NULL;
  workers = 0, inside = 0, sleepers = 0;
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, forget_workers); }

static void start_workers(int wanted) {
  sigset_t all, before;  // signals are for Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  // If the system refuses a thread, those that exist do its share.
  for (pthread_t thread; workers < wanted && !pthread_create(&thread, NULL, worker, (void *)(size_t)(workers + 1)); workers++)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void run_plan(const Pack *packs, int count, int threads, Counter *counters, char *scratch, long long scratch_bytes,
              double *times) {
  const Job job = {packs, count, threads, counters, scratch, scratch_bytes, times};
  pthread_mutex_lock(&one_caller);
  if (workers < threads - 1) start_workers(threads - 1);
  memset(counters, 0, sizeof(Counter) * count * (threads + 1));
  if (threads > 1) {
    if (atomic_exchange(&wanted_threads, threads) < threads) {
      pthread_mutex_lock(&sleep_lock);
      pthread_cond_broadcast(&more_wanted);
      pthread_mutex_unlock(&sleep_lock);
    }
    atomic_store(&current, &job);
    atomic_fetch_add(&jobs_started, 1);
    if (atomic_load(&sleepers)) {
      pthread_mutex_lock(&sleep_lock);
      pthread_cond_broadcast(&wake);
      pthread_mutex_unlock(&sleep_lock);
    }
  }
  work(&job, 0);
  if (times) times[count] = seconds();
  atomic_store(&current, NULL);
  for (int spins = 0; atomic_load(&inside); spins += spins < 1 << 20) relax(spins);
  pthread_mutex_unlock(&one_caller);
}
