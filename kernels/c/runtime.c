// The worker threads, and the one call that runs a whole plan.
//
// Each thread first takes the tasks of its own share of a pack, so the same rows stay in the same core's cache from
// one pack to the next, and then helps with the others'. A pack is over when its tasks are done, whoever did them.
#include <stdatomic.h>
#include <string.h>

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

static Lock one_caller = NEW_LOCK, sleep_lock = NEW_LOCK;
static Condition wake = NEW_CONDITION, more_wanted = NEW_CONDITION;
static _Atomic(const Job *) current;
static atomic_int jobs_started, inside, sleepers, wanted_threads;
static int workers;

static void relax(int spins) {
  if (spins > 2000) give_way();  // whoever we wait for may need this core
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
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

static void worker(int me) {
  for (int seen = 0;;) {
    if (me >= atomic_load(&wanted_threads)) {  // left over from a program with more threads
      acquire(&sleep_lock);
      while (me >= atomic_load(&wanted_threads)) wait_for(&more_wanted, &sleep_lock);
      release(&sleep_lock);
    }
    // A training loop comes back within microseconds; only an idle program puts its workers to sleep.
    const double patience = seconds() + 500e-6;
    for (int spins = 0; atomic_load(&jobs_started) == seen && seconds() < patience; spins++) relax(spins);
    if (atomic_load(&jobs_started) == seen) {
      acquire(&sleep_lock);
      atomic_fetch_add(&sleepers, 1);
      while (atomic_load(&jobs_started) == seen) wait_for(&wake, &sleep_lock);
      atomic_fetch_sub(&sleepers, 1);
      release(&sleep_lock);
    }
    seen = atomic_load(&jobs_started);
    atomic_fetch_add(&inside, 1);
    const Job *job = atomic_load(&current);
    if (job && me < job->threads) work(job, me);
    atomic_fetch_sub(&inside, 1);
  }
}

// A forked child has none of the threads, and starts its own.
static void forget_workers(void) {
  one_caller = sleep_lock = (Lock)NEW_LOCK;
  wake = more_wanted = (Condition)NEW_CONDITION;
  current = NULL;
  workers = 0, inside = 0, sleepers = 0;
}

EXPORT void run_plan(const Pack *packs, int count, int threads, Counter *counters, char *scratch,
                     long long scratch_bytes, double *times) {
  const Job job = {packs, count, threads, counters, scratch, scratch_bytes, times};
  acquire(&one_caller);
  while (workers < threads - 1 && start_worker(workers + 1)) workers++;  // if one is refused, the others do its share
  memset(counters, 0, sizeof(Counter) * count * (threads + 1));
  if (threads > 1) {
    if (atomic_exchange(&wanted_threads, threads) < threads) {
      acquire(&sleep_lock);
      wake_all(&more_wanted);
      release(&sleep_lock);
    }
    atomic_store(&current, &job);
    atomic_fetch_add(&jobs_started, 1);
    if (atomic_load(&sleepers)) {
      acquire(&sleep_lock);
      wake_all(&wake);
      release(&sleep_lock);
    }
  }
  work(&job, 0);
  if (times) times[count] = seconds();
  atomic_store(&current, NULL);
  for (int spins = 0; atomic_load(&inside); spins += spins < 1 << 20) relax(spins);
  release(&one_caller);
}
