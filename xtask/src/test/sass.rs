//! Checks the machine code of a kernel that makes one call, as compiled for an H100.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::header_use::probes;
use crate::process::{Run, in_parallel};
use crate::tally::Tally;
use crate::{header, tools, workspace};

/// With this many registers a thread, a block of 1,024 still fits.
const MOST_REGISTERS: u32 = 64;

/// The functions that are held to the limits.
const PUTS: &[&str] = &["peal_put", "peal_put_warp", "peal_put_block"];
/// The functions whose registers are only shown.
const WAITS: &[&str] = &["peal_wait_signal"];

pub fn check(tally: &mut Tally) -> Result<()> {
    let (cuda, functions) = (tools::get("cuda")?, header::device_functions()?);
    let inspect = |name: &&str| {
        let function = functions.iter().find(|function| function.name == *name).context("the header lacks it")?;
        let source = workspace::target().join(format!("probes/{name}.cu"));
        let cubin = source.with_extension("cubin");
        workspace::write_if_changed(&source, &probes([function]))?;
        let mut nvcc = cuda.nvcc();
        nvcc.args(["-arch=sm_90", "-cubin", "-I"]).arg(workspace::root().join("include"));
        nvcc.arg(&source).arg("-o").arg(&cubin).read()?;
        let usage = cuda.command("cuobjdump").arg("--dump-resource-usage").arg(&cubin).read()?;
        let listing = cuda.command("nvdisasm").arg("--print-code").arg(&cubin).read()?;
        workspace::write_if_changed(&source.with_extension("sass"), &listing)?;

        let kernel = Kernel::parse(&usage, &listing)?;
        println!(
            "{name}: {} registers, {} bytes of stack, {} instructions",
            kernel.registers,
            kernel.stack,
            kernel.code.len()
        );
        if PUTS.contains(name) { kernel.check_put() } else { Ok(()) }
    };
    let names = [PUTS, WAITS].concat();
    for (name, result) in names.iter().zip(in_parallel(&names, None, inspect)) {
        tally.check(&format!("machine code of {name}"), result);
    }
    Ok(())
}

struct Instruction<'a> {
    /// Whether the next instruction may run instead.
    conditional: bool,
    /// Without its modifiers.
    opcode: &'a str,
    /// The label that it branches to or calls.
    target: Option<&'a str>,
}

struct Kernel<'a> {
    registers: u32,
    stack: u32,
    code: Vec<Instruction<'a>>,
    labels: HashMap<&'a str, usize>,
}

impl<'a> Kernel<'a> {
    /// Reads cuobjdump's resource usage and nvdisasm's listing of a module that has one kernel.
    fn parse(usage: &str, listing: &'a str) -> Result<Self> {
        let resource = |name: &str| {
            let value = usage.split_whitespace().find_map(|field| field.strip_prefix(name)?.parse::<u32>().ok());
            value.with_context(|| format!("cuobjdump gave no {name}"))
        };
        let (mut code, mut labels) = (Vec::new(), HashMap::new());
        for line in listing.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, code.len());
            } else if let Some((_, text)) = line.strip_prefix("/*").and_then(|line| line.split_once("*/")) {
                let opcode = text.split_whitespace().find(|word| !word.starts_with('@')).unwrap_or_default();
                code.push(Instruction {
                    // A branch may also take its condition as a first operand.
                    conditional: text.contains(['@', ',']) || opcode.contains(".DIV") || opcode.contains(".CONV"),
                    opcode: opcode.split(['.', ';']).next().unwrap_or_default(),
                    target: text.split_once("`(").and_then(|(_, rest)| rest.split(')').next()),
                });
            }
        }
        Ok(Self { registers: resource("REG:")?, stack: resource("STACK:")? + resource("LOCAL:")?, code, labels })
    }

    fn check_put(&self) -> Result<()> {
        ensure!(self.registers <= MOST_REGISTERS, "{} registers are more than {MOST_REGISTERS}", self.registers);
        let spills = self.code.iter().any(|instruction| matches!(instruction.opcode, "STL" | "LDL"));
        ensure!(self.stack == 0 && !spills, "it spills or uses local memory");
        for call in self.code.iter().filter(|instruction| instruction.opcode == "CALL") {
            let callee = call.target.unwrap_or("a pointer");
            ensure!(callee.contains("peal_cold_"), "it calls {callee}, which is not a cold function");
        }
        ensure!(self.posts_without_a_call(), "every way through the queue's reservation makes a call");
        Ok(())
    }

    /// Whether some path runs an atomic, as a post does to reserve its slot, then stores, and exits with no call.
    fn posts_without_a_call(&self) -> bool {
        const MILESTONES: [&[&str]; 3] = [&["ATOM", "ATOMG"], &["ST", "STG"], &["EXIT"]];
        let (mut seen, mut pending) = (HashSet::new(), vec![(0, 0)]);
        while let Some((at, passed)) = pending.pop() {
            let Some(instruction) = self.code.get(at).filter(|_| seen.insert((at, passed))) else { continue };
            let passed = passed + usize::from(MILESTONES[passed].contains(&instruction.opcode));
            if passed == MILESTONES.len() {
                return true;
            }
            if instruction.opcode == "BRA" {
                pending.extend(instruction.target.and_then(|label| self.labels.get(label)).map(|at| (*at, passed)));
            }
            if instruction.conditional || !matches!(instruction.opcode, "BRA" | "CALL" | "EXIT" | "RET") {
                pending.push((at + 1, passed));
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USAGE: &str = " Function k:\n  REG:64 STACK:0 SHARED:0 LOCAL:0 CONSTANT[0]:552";
    const LISTING: &str = "k:
        /*0000*/               @P0 EXIT ;
        /*0010*/                   ATOMG.E.ADD.64.STRONG.GPU PT, R2, desc[UR4][R4.64], R2 ;
        /*0020*/              @!P0 BRA `(.L_x_0) ;
        /*0030*/                   CALL.REL.NOINC `($k$peal_cold_room) ;
.L_x_0:
        /*0040*/                   STG.E.64 desc[UR4][R4.64], RZ ;
        /*0050*/                   EXIT ;";

    fn verdict(usage: &str, listing: &str) -> String {
        Kernel::parse(usage, listing).unwrap().check_put().map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn a_cold_call_that_can_be_passed_by_is_allowed() {
        assert_eq!(verdict(USAGE, LISTING), "ok");
    }

    #[test]
    fn each_limit_can_fail() {
        assert_eq!(verdict(&USAGE.replace("REG:64", "REG:65"), LISTING), "65 registers are more than 64");
        assert!(verdict(&USAGE.replace("STACK:0", "STACK:8"), LISTING).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("@P0 EXIT", "STL [R1], R2")).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("peal_cold_room", "__cuda_sm20_div_u64")).contains("div_u64"));
        assert!(verdict(USAGE, &LISTING.replace("@!P0 BRA `(.L_x_0)", "NOP")).contains("makes a call"));
        assert!(verdict(USAGE, &LISTING.replace("@P0 EXIT", "BRA `(.L_x_0)")).contains("makes a call"));
    }
}
