// Runs Python callables from instrumented copies of their machine code: see tracer.py.
//
// Compile with -mgeneral-regs-only. `between_blocks` runs in the midst of the traced code, so it
// must leave vector registers and errno alone, and calls no library.
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstring>

using Word = std::uint64_t;

// A translated block is this header, `events` instruction addresses, and then its code.
struct Block {
    Word address, events;
};

// As in tracer.py. It is shared by all the processes, of which only one runs at a time.
struct State {
    Word saved, spare, leave, values[512];  // For translated code.
    Word ask, answer;                       // Pipes to and from the translator.
    Word first, last;                       // The events to log. A run that logs ends at `last`.
    Word* log;
    std::uint32_t blocks[1 << 19];  // An open hash table of the blocks' own addresses.
};

struct Copy {
    char* buffer;
    const char* variants;
    Word bytes, count;
};

struct Job {
    void* callable;
    const Copy* copies;
    Word count;
};

constexpr Word kOdd = 0x9E3779B97F4A7C15;
// Denormals are flushed, and no exception flag is set.
static const std::uint32_t kServerMode = 0x9FC0;

static State* state;
static const Block* running;
static Word digest, events;
alignas(16) static char stack[1 << 14];

extern "C" {
void* PyObject_CallNoArgs(void*);
void PyErr_Print();

#pragma GCC visibility push(hidden)
void* enter(void* argument, void* (*function)(void*));
void leave_block();
void finished();
Word* saved_rax;
Word their_stack, next_code;
char* our_stack = stack + sizeof stack;
Word between_blocks(Word next);
#pragma GCC visibility pop
}

// A block leaves with its successor's address in rax, and the true rax in State::saved.
asm(R"(
    .text
enter:
    sub $8, %rsp
    lea finished(%rip), %rax
    push %rax
    mov %rsi, %rax
leave_block:
    mov %rsp, their_stack(%rip)
    mov our_stack(%rip), %rsp
    push %rdi
    mov %rax, %rdi
    lahf
    seto %al
    .irp r, rax, rcx, rdx, rsi, r8, r9, r10, r11, r11
    push %\r
    .endr
    call between_blocks
    mov %rax, next_code(%rip)
    .irp r, r11, r11, r10, r9, r8, rsi, rdx, rcx, rax, rdi
    pop %\r
    .endr
    add $127, %al
    sahf
    mov their_stack(%rip), %rsp
    mov saved_rax(%rip), %rax
    mov (%rax), %rax
    jmp *next_code(%rip)
finished:
    add $8, %rsp
    ret
)");

static long call_kernel(long number, Word a, Word b = 0, Word c = 0) {
    asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

static void log_event(Word event, Word instruction, Word value) {
    // The handler of this signal prints the Python stack.
    if (event == state->last) {
        call_kernel(SYS_kill, call_kernel(SYS_getpid, 0), SIGUSR1);
        call_kernel(SYS_exit_group, 0);
    }
    if (event < state->first) return;
    Word* entry = state->log + 2 * (event - state->first);
    entry[0] = instruction, entry[1] = value;
}

static const Block* translated(Word address) {
    constexpr Word kSlots = sizeof state->blocks / sizeof *state->blocks;
    for (Word slot = address * kOdd >> 40;; ++slot) {
        std::uint32_t& entry = state->blocks[slot % kSlots];
        if (!entry && (call_kernel(SYS_write, state->ask, Word(&address), 8) != 8 ||
                       call_kernel(SYS_read, state->answer, Word(&entry), 4) != 4))
            call_kernel(SYS_exit_group, 2);
        const Block* block = reinterpret_cast<const Block*>(Word(entry));
        if (block->address == address) return block;
    }
}

Word between_blocks(Word next) {
    if (running) {
        state->values[running->events - 1] = next;
        const Word* instructions = reinterpret_cast<const Word*>(running + 1);
        Word mixed = digest;
        for (Word i = 0; i < running->events; ++i)
            mixed = (mixed << 23 | mixed >> 41) + state->values[i] * (kOdd + 2 * i);
        for (Word i = 0; state->log && i < running->events; ++i)
            log_event(events + i, instructions[i], state->values[i]);
        digest = (mixed ^ mixed >> 29) * kOdd, events += running->events;
    }
    if (next == Word(finished)) return running = nullptr, next;
    running = translated(next);
    return Word(running + 1) + 8 * running->events;
}

static void run_variant(const Job* jobs, Word count, Word variant, Word* results) {
    for (const Job* job = jobs; job < jobs + count; ++job) {
        for (const Copy* x = job->copies; x < job->copies + job->count; ++x)
            std::memcpy(x->buffer, x->variants + variant % x->count * x->bytes, x->bytes);
        digest = events = 0;
        asm volatile("ldmxcsr %0" ::"m"(kServerMode));
        if (!enter(job->callable, PyObject_CallNoArgs)) PyErr_Print(), _exit(1);
        std::uint32_t flags;
        asm volatile("stmxcsr %0" : "=m"(flags));
        *results++ = digest ^ flags, *results++ = events;
    }
}

// Runs all the jobs once for each variant, each time in a child that starts from the same state.
// `results` gets a digest and a number of events for each. Returns a failed child's status, or 0.
extern "C" int run_variants(State* shared, const Job* jobs, Word count, Word variants,
                            Word* results) {
    state = shared, saved_rax = &state->saved, state->leave = Word(leave_block);
    for (Word variant = 0; variant < variants; ++variant) {
        // fork() would run the handlers of loaded libraries, which change the heap each time.
        const pid_t child = _Fork();
        if (!child) run_variant(jobs, count, variant, results + 2 * count * variant), _exit(0);
        int status = -1;
        if (child < 0 || waitpid(child, &status, 0) < 0 || status) return status;
        if (state->log) state->log += 2 * (state->last - state->first);
    }
    return 0;
}
