// All that a library needs of MinGW's start-up code, which zig would take minutes to build on its first use.
int DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }
// Called before a frame of %rax bytes is made. It touches each page, because the stack grows by only one at a time.
__asm__(".text\n.globl ___chkstk_ms\n___chkstk_ms:\n"
        "  push %rax; push %rcx; mov %rsp, %rcx\n"
        "1: sub $4096, %rcx; test %eax, (%rcx); sub $4096, %rax; ja 1b\n"
        "  pop %rcx; pop %rax; ret");
