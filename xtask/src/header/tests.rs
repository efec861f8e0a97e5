//! The translator against literal PTX.

use anyhow::Result;

use super::declarations::Signature;
use super::inline::translate;
use super::module::Module;
use super::{limits, wrapper};

/// A module whose one function, `f`, takes a handle, a 32-bit value and a 64-bit one, and returns 32 bits.
fn module_of(body: &str) -> String {
    format!(
        ".visible .func (.param .b32 func_retval0) f(\n.param .align 8 .b8 f_param_0[16],\n.param .b32 f_param_1,\n\
         .param .b64 f_param_2\n)\n{{\n{body}\n}}\n"
    )
}

/// What becomes of `body`, without the lines around it that every function gets.
fn translated(body: &str) -> Result<String> {
    let text = translate(&Module::parse(&module_of(body))?.functions[0], None)?.text.replace('\n', "");
    Ok(text.strip_prefix("{.reg .b32 _v0;").unwrap().strip_suffix("_end: mov.b32 %0,_v0;}").unwrap().to_owned())
}

fn defined(ptx: &str, declaration: &str) -> Result<String> {
    wrapper::define_all(&Module::parse(ptx)?, &[Signature::parse(declaration)?])
}

fn refusal(ptx: &str) -> String {
    limits::check(&Module::parse(ptx).unwrap()).unwrap_err().to_string()
}

#[track_caller]
fn assert_fails(result: Result<String>, expected: &str) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(error.contains(expected), "{error}");
}

#[test]
fn statements_are_rewritten() {
    for (ptx, expected) in [
        (".reg .b64 %rd<23>;", ".reg .b64 _d<23>;"),
        ("ld.param.b64 %rd1, [f_param_0];", "mov.b64 _d1,%1;"),
        ("ld.param.b64 %rd1, [f_param_0+8];", "mov.b64 _d1,%2;"),
        ("ld.param.b32 %r7, [f_param_1];", "mov.b32 _r7,%3;"),
        ("ld.param.b64 %rd2, [f_param_2];", "mov.b64 _d2,%4;"),
        ("ld.param.b32 %r3, [f_param_0+12];", "{.reg .b64 _t;shr.u64 _t,%2,32;cvt.u32.u32 _r3,_t;}"),
        ("ld.param.b32 %rd3, [f_param_1];", "{.reg .b32 _t;shr.u32 _t,%3,0;cvt.u64.u32 _d3,_t;}"),
        ("ld.param.s8 %rs1, [f_param_1+2];", "{.reg .b32 _t;shr.u32 _t,%3,16;cvt.s16.s8 _s1,_t;}"),
        ("ld.param.v2.b64 {%rd1, %rd2}, [f_param_0];", "mov.b64 _d1,%1;mov.b64 _d2,%2;"),
        ("ld.param.v2.b64 {_, %rd2}, [f_param_0];", "mov.b64 _d2,%2;"),
        ("st.param.b32 [func_retval0], 6;\nret;", "mov.b32 _v0,6;"),
        ("st.param.b32 [func_retval0], %rd4;", "cvt.u32.u64 _v0,_d4;"),
        ("ret;\n@!%p2 ret;\nret;", "bra _end;@!_p2 bra _end;"),
        ("mov.u32 %r1, %tid.x;\nmov.u64 %rd1, %globaltimer;", "mov.u32 _r1,%%tid.x;mov.u64 _d1,%%globaltimer;"),
        ("$L__BB2_7:\n.pragma \"nounroll\";\n@%p6 bra $L__BB2_7;", "_L0: .pragma \"nounroll\";@_p6 bra _L0;"),
        ("{ .reg .b32 s; mov.u32 %r4, s; }", "{ .reg .b32 s; mov.u32 _r4,s; }"),
        (
            "$L_brx_0: .branchtargets\n$L__BB5_2,\n$L__BB5_3;\nbrx.idx %r1, $L_brx_0;",
            "_L0: .branchtargets _L1,_L2;brx.idx _r1,_L0;",
        ),
    ] {
        assert_eq!(translated(ptx).unwrap(), expected);
    }
}

#[test]
fn unusual_uses_of_arguments_are_refused() {
    assert_fails(translated("mov.b64 %rd1, f_param_0;"), "address of an argument");
    assert_fails(translated("ld.param.b64 %rd1, [f_param_0+4];"), "leaves its word");
    assert_fails(translated("st.param.b8 [func_retval0], 1;"), "whole words");
    assert_fails(
        defined(&module_of("ret;").replace(".align 8", ".align 4"), "int f(a_t a, int b, long c)"),
        "not an integer",
    );
}

const WITH_OUT: &str = "peal_status_t f(peal_local_t flags, peal_cmp_t cmp, uint64_t *seen);";
const LOAD_OUT: &str = "ld.param.b64 %rd3, [f_param_2];\nmov.b64 %rd5, %rd3;";

#[test]
fn an_out_parameter_is_stored_by_the_wrapper() {
    let body = format!("{LOAD_OUT}\nsetp.eq.b64 %p2, %rd3, 0;\n/* peal.out */ st.u64 [%rd5], %rd4;\nret;");
    let expected = r#"
PEAL_DEVICE peal_status_t f(peal_local_t flags, peal_cmp_t cmp, uint64_t *seen) {
    unsigned result_;
    unsigned long long out_;
    unsigned wrote_;
    asm volatile(R"ptx({.reg .b32 _v0;.reg .b64 _out;.reg .b32 _wrote;mov.b64 _out,0;mov.b32 _wrote,0;mov.b64 _d3,%6;mov.b64 _d5,_d3;setp.eq.b64 _p2,_d3,0;mov.b64 _out,_d4;mov.b32 _wrote,1;_end: mov.b32 %0,_v0;
mov.b64 %1,_out;mov.b32 %2,_wrote;})ptx"
        : "=r"(result_), "=l"(out_), "=r"(wrote_)
        : "l"(peal_detail::word(flags, 0)), "l"(peal_detail::word(flags, 1)), "r"((unsigned)cmp), "l"((unsigned long long)(seen != nullptr))
        : "memory");
    if (wrote_) *seen = (uint64_t)out_;
    return (peal_status_t)result_;
}
"#;
    assert_eq!(defined(&module_of(&body), WITH_OUT).unwrap(), expected);
    let pointer = defined(&module_of(&body), "int f(peal_local_t flags, int cmp, void **address)").unwrap();
    assert!(pointer.contains("if (wrote_) *address = (void *)out_;"), "{pointer}");
}

#[test]
fn other_uses_of_an_out_parameter_are_refused() {
    let marked = "/* peal.out */ st.u64 [%rd3], %rd4;";
    assert_fails(defined(&module_of(&format!("{LOAD_OUT}\nst.b64 [%rd5], 0;\n{marked}")), WITH_OUT), "tested for null");
    assert_fails(defined(&module_of(marked), WITH_OUT), "not the out-parameter");
    assert_fails(defined(&module_of(marked), "int f(peal_local_t a, int b, uint64_t c)"), "exactly one");
}

const SCRATCH: &str = ".shared .align 4 .b8 peal_scratch[4];\n";

#[test]
fn the_scratch_word_is_the_last_operand() {
    let ptx = module_of("mov.u32 %r4, peal_scratch;\nst.shared.u32 [%r4], %r1;") + SCRATCH;
    limits::check(&Module::parse(&ptx).unwrap()).unwrap();
    let text = defined(&ptx, "int f(peal_local_t a, int b, uint64_t c)").unwrap();
    assert!(text.contains("mov.u32 _r4,%5;st.shared.u32 [_r4],_r1;"), "{text}");
    assert!(text.contains("\"l\"((unsigned long long)c), \"r\"(peal_detail::scratch<1>())\n"), "{text}");
}

#[test]
fn a_view_hands_over_to_the_handles_function_of_its_level() {
    let function = |symbol: &str, body| {
        module_of(body).replace(" f(", &format!(" {symbol}(")).replace("f_param", &format!("{symbol}_param"))
    };
    let ptx = function("g_block__view", "/* peal.is_warpgroup */ mov.u32 %r1, 0;\n/* peal.continue_as g unless %r2 */")
        + &function("g_block", "ret;");
    let view = Signature::parse("int g_block(peal_local_view_t a, int b, long c)").unwrap();
    let handle = Signature::parse("int g_block(peal_local_t a, int number, long c)").unwrap();
    let signatures = [Signature { symbol: "g_block__view".into(), ..view }, handle];
    let text = wrapper::define_all(&Module::parse(&ptx).unwrap(), &signatures).unwrap();
    let order = [
        "template <bool WARPGROUP> PEAL_DEVICE int g_block(peal_local_t a, int number, long c) {",
        "mov.u32 _r1,%5;{.reg .pred _c;setp.ne.u32 _c,_r2,0;selp.b32 _v0,0,0xffffffff,_c;}bra _end;",
        "\"r\"((unsigned)WARPGROUP)",
        "if (result_ == 0xffffffff) return peal_detail::g_block<WARPGROUP>(a.handle, 0, c);",
        "int g_warpgroup(peal_local_view_t a, int b, long c) {\n    return peal_detail::g_block_view<true>(a, b, c);",
    ];
    assert!(order.map(|part| text.find(part).expect(part)).is_sorted(), "{text}");
    assert_fails(wrapper::define_all(&Module::parse(&ptx).unwrap(), &signatures[..1]), "not in the family");
}

#[test]
fn a_later_gpus_instruction_is_left_to_the_preprocessor() {
    let expected = r#")ptx" PEAL_ON_SM_90_("isspacep.shared is,_d2;") R"ptx( "#;
    assert_eq!(translated("/* peal.sm_90 isspacep.shared is, %rd2; */").unwrap(), expected);
}

#[test]
fn what_cannot_be_inlined_is_refused_with_its_cause() {
    let others = ".func helper\n()\n;\n.func helper()\n{\nret;\n}\n.global .align 1 .b8 table[2] = {1, 2};\n";
    for (body, expected) in [
        (".local .align 8 .b8 __local_depot0[32];", "`f` has a stack frame"),
        ("mov.b64 %rd1, table;", "`f` uses a global"),
        ("{ .shared .align 4 .b8 word[4]; mov.u32 %r1, word; }", "`f` declares memory"),
        ("{.global.b32 word;}", "`f` declares memory"),
        ("ld.shared.u32 %r1, [peal_scratch];", "`f` uses a global"),
        ("call.uni helper, ();", "`f` calls a function"),
        ("prototype_0 : .callprototype ()_ ();", "`f` calls through a pointer"),
        ("@%p1 trap;", "`f` can end the kernel"),
    ] {
        let message = refusal(&(module_of(body) + others + SCRATCH));
        assert!(message.contains(expected) && message.contains(body), "{message}");
    }
}

#[test]
fn a_panic_is_traced_to_its_source_line() {
    let symbol = "_ZN4core9panicking18panic_bounds_check17h0123456789abcdefE";
    let ptx = module_of(&format!(".loc 1 41 5\n.loc 1 0 5\ncall.uni {symbol}, ();"))
        + &format!(".func {symbol}()\n.noreturn\n{{\ntrap;\n}}\n.file 1 \"src/queue.rs\"\n");
    let message = refusal(&ptx);
    assert!(
        message.ends_with("call.uni core::panicking::panic_bounds_check, ();\n    after src/queue.rs:41"),
        "{message}"
    );
    assert!(message.contains("`f` can panic"), "{message}");
}
