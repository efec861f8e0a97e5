//! The rules that are read off a crate's LLVM IR. There a bit count shows whichever function of `core` it hides in.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::ptx::declares_memory;

/// Something that device code must not do.
pub struct Rule {
    pub name: &'static str,
    is_broken_by: fn(instruction: &str) -> bool,
}

pub const RULES: &[Rule] = &[
    // rust-cuda's back end makes a trap or an undefined value of a count in another width, and says nothing.
    Rule {
        name: "counts bits only in 32-bit words",
        is_broken_by: |instruction| {
            let width = |name| intrinsic_type(instruction, name);
            ["ctpop", "ctlz", "cttz"].into_iter().filter_map(width).any(|width| width != "i32")
        },
    },
    // libNVVM does not reduce the count, and gives 0 for one above the width.
    Rule {
        name: "rotates no word",
        is_broken_by: |instruction| ["fshl", "fshr"].iter().any(|name| intrinsic_type(instruction, name).is_some()),
    },
    Rule { name: "does not use core's fence", is_broken_by: |instruction| instruction.starts_with("fence ") },
    // A compiler may copy an `asm!` into divergent branches, and each copy would have memory of its own.
    Rule {
        name: "declares no memory inside an asm!",
        is_broken_by: |instruction| assembly(instruction).is_some_and(|ptx| declares_memory(&ptx)),
    },
    Rule {
        name: "has no asm! that threads must reach in the same copy",
        is_broken_by: |instruction| assembly(instruction).is_some_and(|ptx| ptx.split([' ', ';', '{']).any(is_aligned)),
    },
];

/// The type for which an instruction calls one of LLVM's intrinsics, if it calls that one.
fn intrinsic_type<'a>(instruction: &'a str, name: &str) -> Option<&'a str> {
    instruction.split_once(&format!("@llvm.{name}."))?.1.split('(').next()
}

/// The template of the `asm!` that an instruction is, on one line.
fn assembly(instruction: &str) -> Option<String> {
    Some(instruction.split_once(" asm ")?.1.split('"').nth(1)?.replace("\\0A", " ").replace("\\09", " "))
}

/// Whether PTX wants all threads of a warp to run the very same instruction of this opcode. `bar` implies `.aligned`.
fn is_aligned(opcode: &str) -> bool {
    match opcode.split('.').collect::<Vec<_>>()[..] {
        ["bar", "warp", ..] => false,
        ["bar", _, ..] => true,
        ["vote" | "shfl", mode, ..] => mode != "sync",
        ref parts => parts[1..].contains(&"aligned"),
    }
}

/// A function's symbol and its instructions.
type Function<'a> = (&'a str, Vec<&'a str>);

impl Rule {
    /// Fails with each instruction that breaks the rule, and the calls that lead to it.
    pub fn check(&self, ir: &str) -> Result<()> {
        let functions: Vec<_> = ir.split("\ndefine ").skip(1).filter_map(parse_function).collect();
        let has_assembly = functions.iter().flat_map(|(_, body)| body).any(|line| assembly(line).is_some());
        ensure!(has_assembly, "the IR shows no `asm!`, so it is not that of device code");

        let mut report = String::new();
        for (symbol, body) in &functions {
            for instruction in body.iter().filter(|instruction| (self.is_broken_by)(instruction)) {
                let users: Vec<_> = users_in_peal(&functions, symbol).into_iter().collect();
                report += &format!("\n  {instruction}\n    in {}", users.join(", "));
            }
        }
        ensure!(report.is_empty(), "it has{report}");
        Ok(())
    }
}

fn parse_function(definition: &str) -> Option<Function<'_>> {
    let symbol = definition.split_once('@')?.1.split('(').next()?;
    let body = definition.lines().skip(1).take_while(|line| *line != "}").map(str::trim);
    Some((symbol, body.filter(|line| !line.starts_with(';')).collect()))
}

/// The name of a function, or for a library's those of its nearest callers among peal's own.
fn users_in_peal(functions: &[Function], symbol: &str) -> BTreeSet<String> {
    let (mut users, mut seen, mut pending) = (BTreeSet::new(), BTreeSet::from([symbol]), vec![symbol]);
    while let Some(symbol) = pending.pop() {
        let name = format!("{:#}", rustc_demangle::demangle(symbol.trim_matches('"')));
        let call = format!("@{symbol}(");
        let callers = functions.iter().filter(|(_, body)| body.iter().any(|line| line.contains(&call)));
        let callers: Vec<_> = callers.map(|(caller, _)| *caller).collect();
        if name.contains("peal") || callers.is_empty() {
            users.insert(name);
        } else {
            pending.extend(callers.into_iter().filter(|caller| seen.insert(caller)));
        }
    }
    users
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `peal_put` reaches the instruction through a function of `core`.
    fn module_with(instruction: &str) -> String {
        format!(
            "; a module\ndefine internal i32 @_ZN4core3num5inner17h0123456789abcdefE(i64 %x) {{\n  {instruction}\n}}\n\n\
             define void @peal_put() {{\n  call void asm sideeffect \"fence.acq_rel.gpu;\", \"\"()\n  \
             %n = call i32 @_ZN4core3num5inner17h0123456789abcdefE(i64 1)\n}}\n\ndeclare i64 @llvm.ctpop.i64(i64)\n"
        )
    }

    fn broken_by(instruction: &str) -> Vec<&'static str> {
        let broken = RULES.iter().filter(|rule| rule.check(&module_with(instruction)).is_err());
        broken.map(|rule| rule.name).collect()
    }

    fn asm(ptx: &str) -> String {
        format!("%0 = call i32 asm sideeffect alignstack \"{ptx}\", \"=&r,~{{memory}}\"()")
    }

    #[test]
    fn each_rule_finds_its_own_offence() {
        for (instruction, rule) in [
            ("%0 = call i64 @llvm.ctpop.i64(i64 8)".to_owned(), "counts bits"),
            ("%0 = call i64 @llvm.cttz.i64(i64 %x, i1 false)".to_owned(), "counts bits"),
            ("%0 = call i8 @llvm.ctlz.i8(i8 %x, i1 true)".to_owned(), "counts bits"),
            ("%0 = call i64 @llvm.fshr.i64(i64 %x, i64 %x, i64 %n)".to_owned(), "rotates"),
            ("%0 = call i32 @llvm.fshl.i32(i32 %x, i32 %x, i32 %n)".to_owned(), "rotates"),
            ("fence syncscope(\"singlethread\") acquire".to_owned(), "core's fence"),
            (asm("{ .shared .align 4 .b8 word[4]; mov.u32 ${0}, word; }"), "declares no memory"),
            (asm("{\\0A.local .b32 word;\\0A}"), "declares no memory"),
            (asm("bar.sync 0;"), "same copy"),
            (asm("{barrier.red.popc.aligned.u32 ${0}, 0, p; }"), "same copy"),
            (asm("vote.ballot.b32 ${0}, p;"), "same copy"),
        ] {
            let broken = broken_by(&instruction);
            assert!(matches!(broken[..], [name] if name.contains(rule)), "{instruction} breaks {broken:?}");
        }
    }

    #[test]
    fn the_forms_that_device_code_uses_break_no_rule() {
        for instruction in [
            "%0 = call i32 @llvm.cttz.i32(i32 %x, i1 false)".to_owned(),
            asm("{ .reg .pred vote; vote.sync.ballot.b32 ${0}, vote, ${1}; barrier.red.popc.u32 ${0}, 0, vote; }"),
            asm("bar.warp.sync ${0}; ld.shared.u32 ${0}, [${1}];"),
        ] {
            assert_eq!(broken_by(&instruction), [""; 0], "{instruction}");
        }
    }

    #[test]
    fn an_offence_is_traced_to_its_caller_and_empty_ir_is_refused() {
        let error = RULES[0].check(&module_with("%0 = call i64 @llvm.ctpop.i64(i64 8)")).unwrap_err();
        assert_eq!(error.to_string(), "it has\n  %0 = call i64 @llvm.ctpop.i64(i64 8)\n    in peal_put");
        assert!(RULES[0].check("").is_err());
    }
}
