"""Copies a block of x86-64 code, and adds code that notes all that its time can depend on.

That is each address that it touches, the mask of a masked move, the length of a string move, the
operands of an integer division, and where it goes next. Each of those is an event. The added code
changes no flag and leaves the stack alone, and calls push their original return addresses.
"""

import ctypes
import struct

import iced_x86 as x86
from iced_x86 import Code, FlowControl, Instruction, MemoryOperand, Mnemonic, OpKind, Register
from iced_x86 import RegisterExt as Registers

RAX, RCX, RDX, RSI, RDI = Register.RAX, Register.RCX, Register.RDX, Register.RSI, Register.RDI
_MOST_EVENTS = 480
_MASKED_MOVES = Mnemonic.VMASKMOVPS, Mnemonic.VMASKMOVPD, Mnemonic.VPMASKMOVD, Mnemonic.VPMASKMOVQ
_VECTOR_STORES = {
    16: Code.VEX_VMOVDQU_XMMM128_XMM,
    32: Code.VEX_VMOVDQU_YMMM256_YMM,
    64: Code.EVEX_VMOVDQU64_ZMMM512_K1Z_ZMM,
}
_UPPER_VECTOR_STORES = {
    16: Code.EVEX_VMOVDQU64_XMMM128_K1Z_XMM,
    32: Code.EVEX_VMOVDQU64_YMMM256_K1Z_YMM,
    64: Code.EVEX_VMOVDQU64_ZMMM512_K1Z_ZMM,
}
_LOADS = {
    1: (Code.MOVZX_R32_RM8, Register.EAX),
    2: (Code.MOVZX_R32_RM16, Register.EAX),
    4: (Code.MOV_R32_RM32, Register.EAX),
    8: (Code.MOV_R64_RM64, RAX),
}
# A system call, except that clone and clone3 give EAGAIN. So a pool's work stays on this thread.
_SYSCALL = bytes.fromhex(
    "8d48c8 e30c"  # lea ecx, [rax - 56]; jrcxz refuse
    "8d884dfeffff e304"  # lea ecx, [rax - 435]; jrcxz refuse
    "0f05 eb07"  # syscall; jmp done
    "48c7c0f5ffffff"  # refuse: mov rax, -11
)
_encoder, _info = x86.Encoder(64), x86.InstructionInfoFactory()


def decode(address):
    """The instruction at an address of this process, and its bytes."""
    # The next page may be unmapped, so it is read only if the instruction goes on there.
    for size in (min(15, 4096 - address % 4096), 15):
        raw = ctypes.string_at(address, size)
        if not (found := x86.Decoder(64, raw, ip=address).decode()).is_invalid:
            return found, raw[: found.len]
    raise AssertionError(f"cannot decode {raw.hex()}")


def _encoded(instruction):
    _encoder.encode(instruction, 0)
    return _encoder.take_buffer()


def _move(opcode, register, address):
    number = register - RAX
    return struct.pack("<4BI", 0x48 | number >> 3 << 2, opcode, number % 8 << 3 | 4, 0x25, address)


def _store(register, address):
    return _move(0x89, register, address)


def _load(register, address):
    return _move(0x8B, register, address)


def _set(register, value):
    number = register - RAX
    return struct.pack("<2BQ", 0x48 | number >> 3, 0xB8 | number % 8, value)


def _absolute(address):
    return MemoryOperand(displ=address, displ_size=8)


def _operand(x, indexed=True):
    index, scale = (x.memory_index, x.memory_index_scale) if indexed else (Register.NONE, 1)
    offset = ctypes.c_int32(x.memory_displacement).value
    size = 1 if x.memory_base else 8
    return MemoryOperand(x.memory_base, index, scale, offset, size, False, x.segment_prefix)


def call_untraced(address, state):
    """In place of a Block, for a function whose arguments are all in registers."""
    call = bytes.fromhex("50") + _set(RAX, address) + bytes.fromhex("ffd0 59")  # Push, call, pop.
    back = _store(RAX, state) + b"\x58" + _jump_through(state + 16)
    return struct.pack("<3Q", address, 1, address) + call + back


def _jump_through(address):
    return struct.pack("<3BI", 0xFF, 0x24, 0x25, address)


class Block:
    """The translation of the code at `address`. `state` is the address of tracer.cpp's State."""

    def __init__(self, address, state):
        self._saved, self._spare, leave, self._values = range(state, state + 32, 8)
        self._leave = _jump_through(leave)
        self._events, code, at = [], [], address
        while True:
            x, raw = decode(at)
            self._at, at = at, x.next_ip
            code.append(self._notes(x))
            if x.mnemonic == Mnemonic.SYSCALL:
                code.append(_SYSCALL)
            elif x.flow_control != FlowControl.NEXT:
                code.append(self._branch(x, raw))
                break
            else:
                code.append(self._relocated(x) if x.is_ip_rel_memory_operand else raw)
            if len(self._events) > _MOST_EVENTS:
                code.append(self._go_to(at))
                break
        header = address, len(self._events) + 1, *self._events, self._at
        self.bytes = struct.pack(f"<{len(header)}Q", *header) + b"".join(code)

    def _slot(self, words=1):
        self._events += [self._at] * words
        return self._values + 8 * (len(self._events) - words)

    def _note(self, into_rax):
        noted = into_rax + _store(RAX, self._slot())
        return _store(RAX, self._saved) + noted + _load(RAX, self._saved)

    def _note_registers(self, *registers):
        return b"".join(_store(register, self._slot()) for register in registers)

    def _note_vector(self, register):
        size = Registers.size(register)
        code = (_VECTOR_STORES if Registers.number(register) < 16 else _UPPER_VECTOR_STORES)[size]
        return _encoded(
            Instruction.create_mem_reg(code, _absolute(self._slot(size // 8)), register)
        )

    def _notes(self, x):
        if x.is_string_instruction:
            counted = [RCX] * (x.has_rep_prefix or x.has_repne_prefix)
            used = {memory.base for memory in _info.info(x).used_memory()}
            return self._note_registers(*counted, *sorted(used))
        notes = b""
        if x.mnemonic in (Mnemonic.DIV, Mnemonic.IDIV):
            notes += self._note_registers(RAX, RDX) + self._note(self._first_operand(x))
        kinds = [x.op_kind(place) for place in range(x.op_count)]
        if OpKind.MEMORY not in kinds or x.mnemonic in (Mnemonic.LEA, Mnemonic.NOP):
            return notes
        if x.mnemonic in _MASKED_MOVES:
            notes += self._note_vector(x.op1_register)
        if x.op_mask and (kinds[0] == OpKind.MEMORY or x.is_vsib):
            mask = Instruction.create_reg_reg(Code.VEX_KMOVW_R32_KR, Register.EAX, x.op_mask)
            notes += self._note(_encoded(mask))
        if x.is_vsib:
            notes += self._note_vector(x.memory_index)
            notes += b"" if x.op_mask else self._note_vector(x.op2_register)
        if x.memory_index or x.memory_base not in (Register.NONE, Register.RIP, Register.RSP):
            address = _operand(x, indexed=not x.is_vsib)
            notes += self._note(_encoded(Instruction.create_reg_mem(Code.LEA_R64_M, RAX, address)))
        return notes

    def _first_operand(self, x):
        """Code that reads it into rax."""
        if x.op0_kind == OpKind.REGISTER:
            load = _LOADS[Registers.size(x.op0_register)]
            return _encoded(Instruction.create_reg_reg(*load, x.op0_register))
        load = _LOADS[x86.MemorySizeExt.size(x.memory_size)]
        if not x.is_ip_rel_memory_operand:
            return _encoded(Instruction.create_reg_mem(*load, _operand(x)))
        read = Instruction.create_reg_mem(*load, MemoryOperand(RAX))
        return _set(RAX, x.ip_rel_memory_address) + _encoded(read)

    def _relocated(self, x):
        """The copy is too far from the original's data, so it reaches that through a register."""
        used = {Registers.full_register(use.register) for use in _info.info(x).used_registers()}
        base = next(free for free in (RSI, RDI, Register.RBX, RCX, RDX) if free not in used)
        before = _store(base, self._saved) + _set(base, x.ip_rel_memory_address)
        x.memory_base, x.memory_displacement, x.memory_displ_size = base, 0, 0
        return before + _encoded(x) + _load(base, self._saved)

    def _go_to(self, address):
        return _store(RAX, self._saved) + _set(RAX, address) + self._leave

    def _branch(self, x, raw):
        flow = x.flow_control
        if flow == FlowControl.CONDITIONAL_BRANCH:
            onward = self._go_to(x.next_ip)
            short = bytes([raw[-5] - 0x10]) if x.is_jcc_near else raw[:-1]
            return short + bytes([len(onward)]) + onward + self._go_to(x.near_branch_target)
        if flow in (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CALL):
            target = _set(RAX, x.near_branch_target)
        elif flow in (FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL):
            target = self._first_operand(x)
        else:
            assert x.code == Code.RETNQ, f"cannot trace {x}"
            target = b"\x58"  # pop rax
        if flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL):
            push = _set(RAX, x.next_ip) + b"\x50"
            target += _store(RAX, self._spare) + push + _load(RAX, self._spare)
        return _store(RAX, self._saved) + target + self._leave
