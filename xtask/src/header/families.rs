//! The families of device functions. Each has a file of bodies for each path set, which C++ reads only if it asks for it.

/// Some device functions.
pub struct Family {
    /// Its files' name. In capitals, it is its bit's in `PEAL_OPS`.
    pub name: &'static str,
    /// A function belongs to the first family that has part of its Rust name here.
    parts: &'static [&'static str],
}

/// What every file gets: handles, views, windows, waits and flushes.
const BASIC: Family = Family { name: "basic", parts: &[""] };

pub const FAMILIES: &[Family] = &[
    Family { name: "lists", parts: &["_list", "_put_strided"] },
    Family { name: "barriers", parts: &["_barrier", "__group"] },
    Family { name: "atomics", parts: &["_fetch_add", "_compare_swap"] },
    Family { name: "signals", parts: &["_put_signal", "_put_value_signal", "_signal_add", "_signal_set"] },
    Family { name: "rma", parts: &["_put", "_get"] },
    BASIC,
];

impl Family {
    pub fn has(&self, symbol: &str) -> bool {
        let own = FAMILIES.iter().find(|family| family.parts.iter().any(|part| symbol.contains(part)));
        own.is_some_and(|own| own.name == self.name)
    }

    /// Lines that the preprocessor keeps only if the family is wanted.
    pub fn guard(&self, lines: &str) -> String {
        if self.name == BASIC.name {
            return format!("{lines}\n");
        }
        format!("#if (PEAL_OPS) & PEAL_OPS_{}\n{lines}\n#endif\n", self.name.to_uppercase())
    }
}
