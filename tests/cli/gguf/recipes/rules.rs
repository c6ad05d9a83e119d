//! A user's recipe: a TOML file of rules over a built-in base.

use crate::gguf::cases::{peer_blocks, peer_output};
use crate::gguf::fixtures::file::Gguf;
use crate::gguf::fixtures::models::{self, FFN_UP, LLAMA};
use crate::gguf::fixtures::tensor::{Dtype, Tensor};
use crate::gguf::fixtures::{assert_refused, folder_with, quantize};
use crate::gguf::plan::Plan;
use crate::support::scratch::Scratch;
use crate::support::text;

/// Q4_0 has no rules of its own inside the blocks, and never gives Q5_1.
const JOB: &str = "Q4_0 --recipe recipe.toml";

const EVERY_KEY: &str = r#"version = 1
base = "llama.cpp"

[[rule]] # The first and the last blocks.
name = "ffn_down"
layers = "0-1,15-"
shape = [512, "*"]
min_weights = 1000
max_weights = 2000
type = "Q5_1"

[[rule]]
name = "attn_q"
type = "keep"
"#;

fn folder(model: &Gguf, recipe: impl AsRef<[u8]>) -> Scratch {
    let scratch = folder_with(model);
    scratch.write("recipe.toml", recipe);
    scratch
}

fn plan(recipe: &str) -> Plan {
    Plan::of(&folder(&LLAMA.build(), recipe), JOB)
}

/// Checks which tensors of [`LLAMA`] a rule with these conditions catches.
#[track_caller]
fn assert_catches(conditions: &str, expected: &[String]) {
    let plan = plan(&format!("[[rule]]\n{conditions}\ntype = 'Q5_1'"));
    assert_eq!(plan.names_in("Q5_1"), expected, "{conditions}");
}

fn in_blocks(stem: &str, blocks: impl IntoIterator<Item = u32>) -> Vec<String> {
    blocks.into_iter().map(|block| format!("blk.{block}.{stem}.weight")).collect()
}

#[test]
fn a_name_is_a_regex_that_ignores_case() {
    assert_catches("name = 'FFN_Up'", &in_blocks("ffn_up", 0..17));
    assert_catches(r"name = '^blk\.1\d\.attn_[v-z]'", &in_blocks("attn_v", 10..17));
}

#[test]
fn layers_are_ranges_or_one_integer() {
    let blocks = [0, 1, 2, 3, 7, 15, 16];
    assert_catches("name = 'ffn_up'\nlayers = '0-3,7,15-'", &in_blocks("ffn_up", blocks));
    assert_catches("name = 'ffn_up'\nlayers = 1", &in_blocks("ffn_up", [1]));
    // `output.weight` is in no layer.
    assert_catches("name = 'output'\nlayers = '0-'", &in_blocks("attn_output", 0..17));
}

/// `ffn_down` is 512 by 2, and every other matrix 256 by 2.
#[test]
fn shapes_and_sizes_select_tensors() {
    let wide = in_blocks("ffn_down", 0..17);
    for conditions in ["shape = [512, 2]", "shape = [512, '*']", "min_weights = 1024"] {
        assert_catches(conditions, &wide);
    }
    assert_catches("name = 'down|up'\nmax_weights = 512", &in_blocks("ffn_up", 0..17));
    for conditions in ["shape = [2, 512]", "min_weights = 1025", "max_weights = 511"] {
        assert_catches(conditions, &[]);
    }
}

#[test]
fn the_first_rule_that_matches_wins_and_is_given_as_the_reason() {
    let recipe = "[[rule]]\nname = 'ffn_up'\ntype = 'Q8_0'\n[[rule]]\nname = 'ffn'\ntype = 'Q5_1'";
    let scratch = folder(&models::ordinary(), recipe);
    let plan = Plan::of(&scratch, JOB);
    let run = scratch.requant(&format!("model.gguf out.gguf {JOB} --dry-run"));
    let printed = format!("{}{}", run.succeeds().stdout, run.stderr);

    for (name, to, rule) in
        [(FFN_UP, "Q8_0", "rule 1"), ("blk.0.ffn_gate.weight", "Q5_1", "rule 2")]
    {
        let choice = plan.tensor(name);
        assert!(choice.to == to && choice.reason.contains(rule), "{choice:?}");
        assert!(printed.lines().any(|line| line.contains(name) && line.contains(rule)), "{run}");
    }
    let untouched = plan.tensor("blk.0.attn_q.weight");
    assert!(untouched.to == "Q4_0" && !untouched.reason.contains("rule "), "{untouched:?}");
    assert!(plan.recipe.contains("recipe.toml"), "{}", plan.recipe);
    assert_eq!(plan.warnings, [""; 0]);
}

#[test]
fn the_output_is_the_base_but_for_what_the_rules_catch() {
    let recipe = "[[rule]]\nname = 'ffn_up'\nlayers = 0\ntype = 'Q6_K'\n\
                  [[rule]]\nname = 'token_embd'\ntype = 'keep'";
    let model = models::ordinary();
    let mut expected = Gguf::parse(&peer_output("ordinary/Plain/Q4_0"));
    *expected.tensor_mut("token_embd.weight") = model.tensor("token_embd.weight").clone();
    *expected.tensor_mut(FFN_UP) = Tensor {
        dtype: Dtype::named("Q6_K"),
        data: peer_blocks("Q6_K"),
        ..model.tensor(FFN_UP).clone()
    };
    assert_eq!(quantize(&folder(&model, recipe), JOB).difference(&expected), None);
}

#[test]
fn rules_leave_alone_what_the_base_never_converts() {
    let plan =
        Plan::of(&folder(&models::special_names(), "[[rule]]\nname = '.'\ntype = 'Q5_1'"), JOB);
    assert_eq!(plan.tensor(FFN_UP).to, "Q5_1");
    assert_eq!(plan.tensor("blk.0.attn_norm.weight").to, "F32");
    assert_eq!(plan.tensor("blk.0.ffn_gate_inp.weight").to, "F16");
}

#[test]
fn the_base_chooses_for_the_tensors_that_no_rule_catches() {
    for (base, output) in [("", "Q6_K"), ("base = 'generic'", "Q4_0")] {
        let recipe = format!("{base}\n[[rule]]\nname = 'ffn_up'\ntype = 'Q5_1'");
        let plan = Plan::of(&folder(&models::ordinary(), recipe), JOB);
        assert_eq!(plan.tensor("output.weight").to, output, "{base}");
        assert_eq!(plan.tensor(FFN_UP).to, "Q5_1", "{base}");
    }
}

#[test]
fn a_tensor_type_flag_comes_before_the_rules() {
    let scratch = folder(&models::ordinary(), "[[rule]]\nname = 'ffn_up'\ntype = 'Q5_1'");
    let plan = Plan::of(&scratch, &format!("{JOB} --tensor-type blk.0.ffn_up=q8_0"));
    assert_eq!(plan.names_in("Q8_0"), in_blocks("ffn_up", [0]));
    assert_eq!(plan.names_in("Q5_1"), in_blocks("ffn_up", [1]));
}

#[test]
fn a_rule_that_matches_nothing_gets_a_warning() {
    let recipe = "[[rule]]\nname = 'ffn_up'\ntype = 'Q8_0'\n[[rule]]\nname = 'fnn'\ntype = 'Q8_0'";
    let run =
        folder(&models::ordinary(), recipe).requant_on_cpu(&format!("model.gguf out.gguf {JOB}"));
    run.succeeds().says("rule 2").says("recipe.toml");
    assert_eq!(run.stderr.matches("matches nothing").count(), 1, "{run}");
}

#[test]
fn a_recipe_reads_the_same_however_it_was_saved() {
    for recipe in [
        EVERY_KEY.to_owned(),
        text::from_windows(EVERY_KEY),
        EVERY_KEY.to_uppercase(),
        EVERY_KEY.to_lowercase(),
    ] {
        let plan = plan(&recipe);
        assert_eq!(plan.names_in("Q5_1"), in_blocks("ffn_down", [0, 1, 15, 16]), "{recipe:?}");
        assert_eq!(plan.names_in("BF16"), in_blocks("attn_q", 0..17), "{recipe:?}");
    }
}

#[test]
fn a_recipe_in_utf16_needs_its_byte_order_mark() {
    let model = models::ordinary();
    let utf16 = text::utf16(EVERY_KEY);
    let expected = quantize(&folder(&model, EVERY_KEY), JOB);
    assert_eq!(quantize(&folder(&model, &utf16), JOB).difference(&expected), None);
    assert_refused(&folder(&model, &utf16[2..]), JOB, "UTF-8");
}

#[test]
fn a_mistake_gets_its_line_number() {
    let scratch = folder_with(&models::ordinary());
    for (line, mistake) in [
        (1, "version = 2"),
        (2, "base = 'abacus'"),
        (2, "bass = 'generic'"),
        (4, "[[rule]"),
        (5, "name = 'unclosed"),
        (5, "name = 'ffn_(up'"),
        (5, "nmae = 'ffn_up'"),
        (6, "layers = '3-1'"),
        (6, "layers = 'first'"),
        (6, "layers = -1"),
        (7, "shape = [512, 'any']"),
        (8, "min_weights = 'many'"),
        (10, "type = 'Q9_Z'"),
        (14, "type = 4.5"),
    ] {
        let mut lines: Vec<_> = EVERY_KEY.lines().collect();
        lines[line - 1] = mistake;
        let recipe = lines.join("\n");
        for contents in [text::from_windows(&recipe), recipe] {
            scratch.write("recipe.toml", contents);
            let run = assert_refused(&scratch, JOB, "recipe.toml");
            let after = run.stderr.split_once("line ").map_or("", |(_, after)| after);
            let number = after.split(|letter: char| !letter.is_ascii_digit()).next();
            assert_eq!(number, Some(line.to_string().as_str()), "{mistake}: {run}");
        }
    }
}
