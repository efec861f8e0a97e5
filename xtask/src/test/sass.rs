//! Checks the machine code of a kernel that makes one call, as compiled for an H100.

use anyhow::{Context, Result, ensure};

use super::header_use::probes;
use crate::process::{Run, in_parallel};
use crate::tally::Tally;
use crate::{header, tools, workspace};

/// With this many registers a thread, a block of 1,024 still fits.
const MOST_REGISTERS: u32 = 64;

/// A kernel that makes one call.
struct Probe {
    function: &'static str,
    /// The end of the path set's name.
    paths: &'static str,
    /// The call is through views, with the flag `PEAL_ALIGNED`.
    is_by_view: bool,
    most_registers: u32,
}

const fn probe(function: &'static str, paths: &'static str, most_registers: u32) -> Probe {
    Probe { function, paths, is_by_view: false, most_registers }
}

const PROBES: &[Probe] = &[
    probe("peal_put", "ALL", MOST_REGISTERS),
    probe("peal_put_warp", "ALL", MOST_REGISTERS),
    probe("peal_put_block", "ALL", MOST_REGISTERS),
    probe("peal_wait_signal", "ALL", 48),
    probe("peal_put_warp", "MAPPED_AND_NIC", 48),
    probe("peal_wait_signal", "MAPPED_AND_NIC", 24),
    Probe { is_by_view: true, ..probe("peal_put_warp", "MAPPED", 32) },
    probe("peal_wait_signal", "MAPPED", 24),
];

impl Probe {
    fn name(&self) -> String {
        format!("{}-{}{}", self.function, self.paths, if self.is_by_view { "-view" } else { "" })
    }
}

pub fn check(tally: &mut Tally) -> Result<()> {
    let (cuda, functions) = (tools::get("cuda")?, header::device_functions()?);
    let inspect = |probe: &Probe| {
        let name = probe.name();
        let mut overloads = functions.iter().filter(|function| function.name == probe.function);
        let function = overloads.find(|function| function.text.contains("_view_t") == probe.is_by_view);
        let mut text = probes([function.context("the header lacks it")?]);
        if probe.is_by_view {
            text = text.replace(", flags)", ", PEAL_ALIGNED)");
        }
        let source = workspace::target().join(format!("probes/{name}.cu"));
        let cubin = source.with_extension("cubin");
        workspace::write_if_changed(&source, &format!("#define PEAL_PATHS PEAL_PATHS_{}\n{text}", probe.paths))?;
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
        kernel.check(probe.most_registers)
    };
    for (probe, result) in PROBES.iter().zip(in_parallel(PROBES, None, inspect)) {
        tally.check(&format!("machine code of {}", probe.name()), result);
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

    fn check(&self, most_registers: u32) -> Result<()> {
        let has = |opcode| self.code.contains(&opcode);
        ensure!(self.registers <= most_registers, "{} registers are more than {most_registers}", self.registers);
        ensure!(self.stack == 0 && !has("STL") && !has("LDL"), "it spills or uses local memory");
        ensure!(!has("CALL"), "it makes a call, as a 64-bit division does");
        ensure!(has("LDG") || has("ATOMG"), "it reads no memory, so the call was optimised away");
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
        Kernel::parse(usage, listing)
            .unwrap()
            .check(MOST_REGISTERS)
            .map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn each_limit_can_fail() {
        assert_eq!(verdict(USAGE, LISTING), "ok");
        assert_eq!(verdict(&USAGE.replace("REG:64", "REG:65"), LISTING), "65 registers are more than 64");
        assert!(verdict(&USAGE.replace("STACK:0", "STACK:8"), LISTING).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("@P0 EXIT", "STL [R1], R2")).contains("spills"));
        assert!(verdict(USAGE, &LISTING.replace("EXIT", "CALL.REL.NOINC `($k$div)")).contains("makes a call"));
        assert!(verdict(USAGE, &LISTING.replace("ATOMG", "MOV")).contains("reads no memory"));
    }
}
