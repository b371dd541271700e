// Preloaded into a process, this counts what it takes from glibc's allocator, on every thread.
#include <errno.h>
#include <malloc.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void*);

// Bytes held now, the most held at once, and the sum of all requests but those for small objects.
long held, peak, requested;

static void* taken(void* block, size_t size) {
    const long now = __atomic_add_fetch(&held, malloc_usable_size(block), __ATOMIC_RELAXED);
    long seen = __atomic_load_n(&peak, __ATOMIC_RELAXED);
    while (now > seen && !__atomic_compare_exchange_n(&peak, &seen, now, 0, 0, 0)) {}
    if (size >= 1024) __atomic_add_fetch(&requested, size, __ATOMIC_RELAXED);
    return block;
}

static void* given(void* block) {
    __atomic_sub_fetch(&held, malloc_usable_size(block), __ATOMIC_RELAXED);
    return block;
}

void* malloc(size_t size) { return taken(__libc_malloc(size), size); }
void* calloc(size_t count, size_t size) { return taken(__libc_calloc(count, size), count * size); }
void* realloc(void* block, size_t size) { return taken(__libc_realloc(given(block), size), size); }
void* memalign(size_t step, size_t size) { return taken(__libc_memalign(step, size), size); }
void* aligned_alloc(size_t step, size_t size) { return memalign(step, size); }
void free(void* block) { __libc_free(given(block)); }

int posix_memalign(void** block, size_t step, size_t size) {
    return (*block = memalign(step, size)) ? 0 : ENOMEM;
}
