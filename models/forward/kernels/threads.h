/* Work shared among torch's own threads.
 *
 * Compiling with -fopenmp would link the compiler's OpenMP runtime beside torch's, which aborts on
 * macOS, and Apple's clang refuses the flag. GNU's and LLVM's runtimes have the same entry point,
 * GOMP_parallel, so `native.py` stores the address of torch's here. Without it one thread works. */
#include <stdlib.h>

void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* Does part number `index` of `count`, and returns 1 when memory ran out. */
typedef int (*Part)(const void *job, int index, int count);
typedef struct { Part part; const void *job; int count, next, failed; } Team;

static void take_parts(void *argument) {
    Team *team = argument;
    unsigned mode = flush_denormals();
    int index;
    while ((index = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->count)
        if (team->part(team->job, index, team->count))
            __atomic_store_n(&team->failed, 1, __ATOMIC_RELAXED);
    restore_mode(mode);
}

static int in_parts(Part part, const void *job, int count) {
    Team team = {part, job, count, 0, 0};
    if (parallel && count > 1) parallel(take_parts, &team, count, 0);
    else take_parts(&team);
    return team.failed;
}

/* Memory that starts at a cache line. Windows has no aligned_alloc, and macOS's needs whole lines. */
#ifdef _WIN32
#include <malloc.h>
#define allocate(bytes) _aligned_malloc(bytes, 64)
#define release _aligned_free
#else
#define allocate(bytes) aligned_alloc(64, ((bytes) + 63) / 64 * 64)
#define release free
#endif
