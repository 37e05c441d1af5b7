/* Entries that are hard to patch, packed without padding. `awkward` calls each 10 times, directly
   and through a pointer, and returns 0 if every register and flag was kept. */
        .intel_syntax noprefix
#define FUNCTION(name) .type name, @function; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

        .text
FUNCTION(keeps_everything)
        mov r8, r8
        mov r9, r9
        ret
END(keeps_everything)

FUNCTION(adds_carry)
        adc r10, 0
        nop
        ret
END(adds_carry)

FUNCTION(loops_to_entry)
        sub edi, 1
        jg loops_to_entry
        ret
END(loops_to_entry)

FUNCTION(loops_into_entry)
        xor esi, esi
1:      push rdi
        .cfi_adjust_cfa_offset 8
        call keeps_everything
        pop rdi
        .cfi_adjust_cfa_offset -8
        add esi, 1
        cmp esi, 3
        jne 1b
        ret
END(loops_into_entry)

FUNCTION(calls_at_once)
        push rbx
        .cfi_adjust_cfa_offset 8
        call gives_return_address
1:      lea rbx, [rip + 1b]
        sub rax, rbx
        or [rip + faults], rax
        pop rbx
        .cfi_adjust_cfa_offset -8
        ret
END(calls_at_once)

FUNCTION(gives_return_address)
        mov rax, [rsp]
        ret
END(gives_return_address)

FUNCTION(reads_a_global)
        cmp dword ptr [rip + seven], 7
        jne 1f
        ret
1:      ud2
END(reads_a_global)

FUNCTION(jumps_short)
        test rsp, rsp
        jnz keeps_everything
        ud2
END(jumps_short)

FUNCTION(one_byte)
        ret
END(one_byte)

FUNCTION(entered_twice)
        nop
.Lsecond_door:
        mov eax, 1
        ret
END(entered_twice)

FUNCTION(uses_second_door)
        mov eax, 2
        jmp .Lsecond_door
END(uses_second_door)

.macro twice name
        mov edi, 5
        call \name
        mov edi, 5
        lea rax, [rip + \name]
        call rax
.endm

.macro check_keeping how:vararg
        .irp register, rax, rcx, rdx, rsi, rdi, r10, r11
        mov \register, 77
        .endr
        push 0x8d7
        popfq
        \how
        pushfq
        and qword ptr [rsp], 0x8d5
        cmp qword ptr [rsp], 0x8d5
        lea rsp, [rsp + 8]
        jne 2f
        .irp register, rax, rcx, rdx, rsi, rdi, r10, r11
        cmp \register, 77
        jne 2f
        .endr
.endm

        .globl awkward
FUNCTION(awkward)
        push rbx
        .cfi_adjust_cfa_offset 8
        mov ebx, 5
1:      .irp name, loops_to_entry, loops_into_entry, calls_at_once, reads_a_global, jumps_short
        twice \name
        .endr
        .irp name, one_byte, entered_twice, uses_second_door
        twice \name
        .endr
        lea r8, [rip + keeps_everything]
        check_keeping call keeps_everything
        check_keeping call r8
        lea r8, [rip + adds_carry]
        stc
        call adds_carry
        stc
        call r8
        cmp r10, 79
        jne 2f
        dec ebx
        jnz 1b
        mov eax, [rip + faults]
        jmp 3f
2:      mov eax, 1
3:      pop rbx
        .cfi_adjust_cfa_offset -8
        ret
END(awkward)

        .data
seven:  .long 7
faults: .quad 0
        .section .note.GNU-stack, "", @progbits
