//! Checks the machine code of a kernel that makes one call, as compiled for an H100.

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

struct Kernel<'a> {
    registers: u32,
    stack: u32,
    /// The opcodes, without their modifiers.
    code: Vec<&'a str>,
}

impl<'a> Kernel<'a> {
    /// Reads cuobjdump's resource usage and nvdisasm's listing of a module that has one kernel.
    fn parse(usage: &str, listing: &'a str) -> Result<Self> {
        let resource = |name: &str| {
            let value = usage.split_whitespace().find_map(|field| field.strip_prefix(name)?.parse::<u32>().ok());
            value.with_context(|| format!("cuobjdump gave no {name}"))
        };
        let opcode = |line: &'a str| {
            let (_, text) = line.trim().strip_prefix("/*")?.split_once("*/")?;
            text.split_whitespace().find(|word| !word.starts_with('@'))?.split(['.', ';']).next()
        };
        let code = listing.lines().filter_map(opcode).collect();
        Ok(Self { registers: resource("REG:")?, stack: resource("STACK:")? + resource("LOCAL:")?, code })
    }

    fn check_put(&self) -> Result<()> {
        let has = |opcode| self.code.contains(&opcode);
        ensure!(self.registers <= MOST_REGISTERS, "{} registers are more than {MOST_REGISTERS}", self.registers);
        ensure!(self.stack == 0 && !has("STL") && !has("LDL"), "it spills or uses local memory");
        ensure!(!has("CALL"), "it makes a call, as a 64-bit division does");
        ensure!(has("ATOMG"), "it has no atomic with which to reserve a slot");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USAGE: &str = " Function k:\n  REG:64 STACK:0 SHARED:0 LOCAL:0 CONSTANT[0]:552";
    const LISTING: &str = "k:
        /*0000*/               @P0 EXIT ;
        /*0010*/                   ATOMG.E.ADD.64.STRONG.GPU PT, R2, desc[UR4][R4.64], R2 ;
        /*0020*/                   STG.E.64 desc[UR4][R4.64], RZ ;
        /*0030*/                   EXIT ;";

    fn verdict(usage: &str, listing: &str) -> String {
        Kernel::parse(usage, listing).unwrap().check_put().map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn each_limit_can_fail() {
        assert_eq!(verdict(USAGE, LISTING), "ok");
        assert_eq!(verdict(&USAGE.replace("REG:64", "REG:65"), LISTING), "65 registers are more than 64");
        assert!(verdict(&USAGE.replace("STACK:0", "STACK:8"), LISTING).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("@P0 EXIT", "STL [R1], R2")).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("EXIT", "CALL.REL.NOINC `($k$div)")).contains("makes a call"));
        assert!(verdict(USAGE, &LISTING.replace("ATOMG", "LDG")).contains("no atomic"));
    }
}
