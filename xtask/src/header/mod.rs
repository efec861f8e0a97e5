//! Generates the committed files: `peal.h`, the bodies of its device functions, Triton's functions, and the library's own kernels.

mod declarations;
mod families;
mod inline;
mod limits;
mod module;
#[cfg(test)]
mod tests;
mod triton;
mod wrapper;

use anyhow::{Context, Result, ensure};

use self::declarations::Declarations;
pub(crate) use self::declarations::Signature;
use self::families::FAMILIES;
use self::module::Module;
use crate::ptx::Product;
use crate::{ptx, workspace};

const HEADER: &str = "include/peal.h";
/// Includes the bodies that are wanted.
const BODIES: &str = "include/peal_device.inc";

/// Each path set: its folder in `include/peal/`, the end of its macro's name, and its functions.
pub const PATH_SETS: [(&str, &str, &Product); 3] =
    [("all", "ALL", &ptx::C_API), ("nic", "MAPPED_AND_NIC", &ptx::C_API_NIC), ("mapped", "MAPPED", &ptx::C_API_MAPPED)];

fn bodies_path(set: &str, family: &str) -> String {
    format!("peal/{set}/{family}.inc")
}

/// The PTX of one path set's functions, which can all be inlined.
fn build(product: &Product) -> Result<String> {
    let text = product.build()?;
    if let Err(refusal) = limits::check(&Module::parse(&text)?) {
        // Line tables take another build, so they are made only to say where the refused code came from.
        let with_lines = product.build_with_source_lines()?;
        return Err(limits::check(&Module::parse(&with_lines)?).err().unwrap_or(refusal));
    }
    Ok(text)
}

/// Every generated file, by its path in the checkout.
fn generate() -> Result<Vec<(String, String)>> {
    let texts = PATH_SETS.iter().map(|(.., product)| build(product)).collect::<Result<Vec<_>>>()?;
    let declarations = Declarations::generate(&Module::parse(&texts[0])?)?;
    let banner = format!("// {}. Do not edit.\n", ptx::generated_by()?);
    let (mut files, mut index) = (Vec::new(), banner.clone() + include_str!("prelude.inc.in"));
    for ((set, name, _), text) in PATH_SETS.iter().zip(&texts) {
        let module = Module::parse(text)?;
        index += &format!("\n#if PEAL_PATHS == PEAL_PATHS_{name}\n");
        for family in FAMILIES {
            let own: Vec<_> = declarations.device.iter().filter(|it| family.has(&it.symbol)).cloned().collect();
            let path = bodies_path(set, family.name);
            index += &family.guard(&format!("#include \"{path}\""));
            files.push((format!("include/{path}"), banner.clone() + &wrapper::define_all(&module, &own)?));
        }
        index += "#endif\n";
        files.push((triton::path(set), triton::module(set, &module, &declarations.device)?));
    }
    files.extend([(HEADER.into(), declarations.header), (BODIES.into(), index)]);
    for product in ptx::PRODUCTS {
        if let Some(path) = product.committed {
            files.push((path.into(), product.build()?));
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
    let stale: Vec<_> = files.iter().map(|(path, _)| path.as_str()).collect();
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
    let paths = FAMILIES.iter().map(|family| workspace::root().join("include").join(bodies_path("all", family.name)));
    let bodies = paths.map(|path| workspace::read(&path)).collect::<Result<String>>()?;
    let definitions = bodies.lines().filter_map(|line| line.strip_prefix("PEAL_DEVICE ")?.strip_suffix(" {"));
    let mut functions = definitions.map(Signature::parse).collect::<Result<Vec<_>>>()?;
    functions.retain(|function| function.name.starts_with("peal_"));
    ensure!(!functions.is_empty(), "the header defines no device function");
    Ok(functions)
}
