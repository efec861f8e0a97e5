//! Generates the committed files: `peal.h`, the bodies of its device functions, and the library's own kernels.

mod declarations;
mod inline;
mod limits;
mod module;
#[cfg(test)]
mod tests;
mod wrapper;

use anyhow::{Context, Result, ensure};

use self::declarations::Declarations;
pub(crate) use self::declarations::Signature;
use self::module::Module;
use crate::{ptx, workspace};

const HEADER: &str = "include/peal.h";
const BODIES: &str = "include/peal_device.inc";

/// Every generated file, by its path in the checkout.
fn generate() -> Result<Vec<(&'static str, String)>> {
    let text = ptx::C_API.build()?;
    let module = Module::parse(&text)?;
    if let Err(refusal) = limits::check(&module) {
        // Line tables take another build, so they are made only to say where the refused code came from.
        let with_lines = ptx::C_API.build_with_source_lines()?;
        return Err(limits::check(&Module::parse(&with_lines)?).err().unwrap_or(refusal));
    }
    let declarations = Declarations::generate(&module)?;
    let bodies = wrapper::define_all(&module, &declarations.device)?;
    let bodies = format!("// {}. Do not edit.\n{}{bodies}", ptx::generated_by()?, include_str!("prelude.inc.in"));

    let mut files = vec![(HEADER, declarations.header), (BODIES, bodies)];
    for product in ptx::PRODUCTS {
        if let Some(path) = product.committed {
            files.push((path, product.build()?));
        }
    }
    Ok(files)
}

/// Brings the generated files up to date.
pub fn write() -> Result<()> {
    generate()?.iter().try_for_each(|(path, text)| workspace::write_if_changed(&workspace::root().join(path), text))
}

/// Fails if a generated file is not what its sources give.
pub fn check() -> Result<()> {
    let mut files = generate()?;
    files.retain(|(path, text)| !workspace::read(&workspace::root().join(path)).is_ok_and(|old| old == *text));
    let stale: Vec<_> = files.iter().map(|(path, _)| *path).collect();
    ensure!(stale.is_empty(), "out of date: {}; run `cargo xtask header`", stale.join(", "));
    Ok(())
}

/// The committed bodies' first line, if it names a compiler other than ours, whose PTX would differ.
pub fn other_compiler() -> Result<Option<String>> {
    let bodies = workspace::read(&workspace::root().join(BODIES))?;
    let banner = bodies.lines().next().context("the device bodies are empty")?;
    Ok((!banner.contains(&ptx::generated_by()?)).then(|| banner.to_owned()))
}

/// The device functions that the committed header defines.
pub(crate) fn device_functions() -> Result<Vec<Signature>> {
    let bodies = workspace::read(&workspace::root().join(BODIES))?;
    let definitions = bodies.lines().filter_map(|line| line.strip_prefix("PEAL_DEVICE ")?.strip_suffix(" {"));
    let mut functions = definitions.map(Signature::parse).collect::<Result<Vec<_>>>()?;
    functions.retain(|function| function.name.starts_with("peal_"));
    ensure!(!functions.is_empty(), "{BODIES} defines no function");
    Ok(functions)
}
