use serde_json::json;

use super::*;

fn rendered(source: &str) -> Result<String, String> {
    let messages =
        json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let result =
        render(source, &[json!({ "messages": messages })]).and_then(|mut all| all.remove(0));
    result.map_err(|error| error.to_string())
}

/// The expected texts are those of Python's Jinja, as transformers sets it up.
#[test]
fn the_guards_change_no_ordinary_template() {
    let cases = [
        (
            "{% set ns = namespace(all=[], last=none) %}{% for m in messages[::-1] if m.content %}\
             {% set ns.all = ns.all + [m.role] %}{% set ns.last = m %}{% endfor %}\
             {{ ns.all | join('+') }} {{ ns.last.content }}",
            "assistant+user a",
        ),
        (
            "{% macro add(to, text='x') %}{% set to.n = to.n ~ text %}{% endmacro %}\
             {% set ns = namespace(n='') %}{{ add(ns) }}{{ add(to=ns, text='y') }}{{ ns.n }}",
            "xy",
        ),
        (
            "{% for key, item in messages[0].items() | sort %}{{ key }}={{ item }};{% endfor %}",
            "content=a;role=user;",
        ),
        (
            "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
            "123",
        ),
        ("{{ 'y' if 'ab'.startswith(('x', 'a')) }}{{ {'k': [1] * 2}.k | length }}", "y2"),
        ("{{ none is iterable }} {{ 2 * 3 ** 2 }} {{ range(*[1, 3]) | join }}", "False 18 12"),
        (
            "{{ '{}-{:02}'.format('a', 1) }} {{ '%s!' | format('b') }}{{ 'xcx' | trim('x') }}",
            "a-01 b!c",
        ),
        ("{{ [1] | tojson(indent=2, ensure_ascii=false) }}", "[\n  1\n]"),
        (r#"{{ ["<'&>", "\\u003c"] | tojson }}"#, r#"["<'&>", "\\u003c"]"#),
        ("{% for x in [1, 2] %}{{ loop.previtem }}-{{ loop.nextitem }};{% endfor %}", "-2;1-;"),
        ("{%- generation -%} {{ messages[1].content }} {%- endgeneration %}", "b"),
        ("{{ strftime_now('%A %-d %b %Y, %H:%M 100%%') }}", "Wednesday 15 Oct 2025, 12:30 100%"),
    ];
    for (source, expected) in cases {
        assert_eq!(rendered(source).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn a_template_that_would_take_all_stack_time_or_memory_fails() {
    let repeated = |step: &str, end: &str| {
        format!(
            "{{% set n = namespace(s=[1], t='ab') %}}{{% for i in range(99999) %}}\
             {{% set {step} %}}{{% endfor %}}{end}"
        )
    };
    let sources = [
        repeated("n.s = n", "{{ n }}"),
        repeated("n.s = [n.s, n.s]", "{{ n.s == n.s[:] }}"),
        repeated("n.s = {'a': n.s}", ""),
        repeated("n.s = namespace(a=n.s)", ""),
        repeated("n.s = n.s[0:]", ""),
        repeated("n.s = n.s | reverse", ""),
        repeated("n.s = n.s | batch(1)", ""),
        repeated("n.t = n.t ~ n.t", ""),
        format!("{{% set a = 1 %}}{}{{{{ a }}}}", "{% set a = (a, a) %}".repeat(60)),
        "{% macro f(a) %}{{ f(a) }}{% endmacro %}{{ f(1) }}".into(),
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(),
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".into(),
        "{{ [[[[1] * 999] * 999] * 999] | tojson }}".into(),
        "{{ 'a\nb' | indent(9999999999) }}".into(),
        "{{ 2 in [1] * 99999999 }}".into(),
        "{{ ('{0}' * 99999).format('a' * 99999) }}".into(),
        "{{ ('%(a)s' * 9999) | format({'a': 'a' * 99999}) }}".into(),
        "{{ ('a' * 300000).strip('b' * 300000 ~ 'a') }}".into(),
        "{{ ('a' * 300000) | trim('b' * 300000 ~ 'a') }}".into(),
        "{{ '%9999999999d' | format(1) }}".into(),
        "{{ '{:9999999999}'.format(1) }}".into(),
        "{{ [1] | batch(9999999999, 0) }}".into(),
        "{{ [1] | slice(9999999999) }}".into(),
        format!("{{{{ a{} }}}}", "~a".repeat(100_000)),
        format!("{{{{ {}a }}}}", "not ".repeat(100_000)),
        format!("{{{{ {}a{} }}}}", "[".repeat(900), "]".repeat(900)),
        format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)),
        "{% if a %}".repeat(50_000),
    ];
    for source in sources {
        assert!(rendered(&source).is_err(), "{}", &source[..source.len().min(150)]);
    }
}

#[test]
fn the_longest_chains_that_are_allowed_fit_the_stack() {
    let links = LONGEST_CHAIN - 10;
    let elifs = "{% elif false %}".repeat(links);
    let chains = [
        format!("1{}", "+1".repeat(links)),
        format!("1{}", "*1".repeat(links)),
        format!("{}1", "not ".repeat(links)),
        format!("{}1", "-".repeat(links)),
    ];
    for chain in chains {
        let source = format!("{{% if false %}}{elifs}{{% else %}}{{{{ {chain} }}}}{{% endif %}}");
        assert!(rendered(&source).is_ok(), "{}", &chain[..20]);
    }
}

#[test]
fn a_namespace_that_is_put_into_itself_is_a_copy() {
    let source = "{% set n = namespace(s=1) %}{% set n.s = n %}{{ n.s.s }}{{ n | length }}";
    assert_eq!(rendered(source).as_deref(), Ok("11"));
}

#[test]
fn an_indent_is_limited() {
    assert!(rendered("{{ [1] | tojson(indent=99999) }}").unwrap().len() < 100);
}
