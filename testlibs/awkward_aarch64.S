/* Entries that are hard to patch. `awkward` calls each 10 times, directly and through a pointer, and
   returns 0 if each did its work and every register and flag was kept. */
        .arch armv8.5-a
#define FUNCTION(name) .type name, %function; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

        .text
FUNCTION(only_returns)
        ret
END(only_returns)

FUNCTION(jumps_at_once)
        b only_returns
END(jumps_at_once)

FUNCTION(jumps_by_register)
        br x16
END(jumps_by_register)

/* Each of these gets 5 in x0, and must return 0. */
FUNCTION(loops_to_entry)
        subs x0, x0, 1
        b.gt loops_to_entry
        ret
END(loops_to_entry)

FUNCTION(loops_past_its_mark)
        bti c
1:      sub x0, x0, 1
        cbnz x0, 1b
        ret
END(loops_past_its_mark)

FUNCTION(loops_while_signing)
        paciasp
        .cfi_negate_ra_state
        sub x0, x0, 1
        autiasp
        .cfi_negate_ra_state
        cbnz x0, loops_while_signing
        ret
END(loops_while_signing)

FUNCTION(tests_at_once)
        tbz x0, 0, 1f
        mov x0, 0
1:      ret
END(tests_at_once)

FUNCTION(jumps_if_it_must)
        tbnz x0, 1, only_returns
        mov x0, 0
        cbz x0, only_returns
        brk 0
END(jumps_if_it_must)

FUNCTION(takes_a_page)
        adrp x1, five
        ldr x1, [x1, :lo12:five]
        sub x0, x0, x1
        ret
END(takes_a_page)

FUNCTION(takes_an_address)
        adr x1, five
        ldr x1, [x1]
        sub x0, x0, x1
        ret
END(takes_an_address)

FUNCTION(holds_data)
        ldr x1, 1f
        sub x0, x0, x1
        ret
1:      .quad 5
END(holds_data)

FUNCTION(entered_twice)
        bti c
.Lsecond_door:
        mov x0, 0
        ret
END(entered_twice)

FUNCTION(uses_second_door)
        nop
        b .Lsecond_door
END(uses_second_door)

.macro twice name
        mov x0, 5
        bl \name
        cbnz x0, 2f
        mov x0, 5
        adr x9, \name
        blr x9
        cbnz x0, 2f
.endm

.macro check_keeping how:vararg
        mov x0, 0xb0000000
        msr nzcv, x0
        .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
        mov x\number, 77 + \number
        .endr
        adr x16, only_returns
        \how
        mrs x20, nzcv
        eor x20, x20, 0xf0000000
        eor x20, x20, 0x40000000
        cbnz x20, 2f
        .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
        cmp x\number, 77 + \number
        b.ne 2f
        .endr
        adr x20, only_returns
        cmp x16, x20
        b.ne 2f
.endm

        .globl awkward
FUNCTION(awkward)
        stp x19, x30, [sp, -32]!
        .cfi_def_cfa_offset 32
        .cfi_offset x30, -24
        str x20, [sp, 16]
        mov x19, 5
1:      .irp name, loops_to_entry, loops_past_its_mark, loops_while_signing, tests_at_once
        twice \name
        .endr
        .irp name, jumps_if_it_must, takes_a_page, takes_an_address, holds_data, entered_twice
        twice \name
        .endr
        twice uses_second_door
        .irp name, only_returns, jumps_at_once, jumps_by_register
        check_keeping bl \name
        adr x20, \name
        check_keeping blr x20
        .endr
        subs x19, x19, 1
        b.ne 1b
2:      mov x0, x19
        ldr x20, [sp, 16]
        ldp x19, x30, [sp], 32
        .cfi_def_cfa_offset 0
        .cfi_restore x30
        ret
END(awkward)

        .data
five:   .quad 5
        .section .note.GNU-stack, "", %progbits
