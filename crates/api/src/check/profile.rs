//! Checks profiler rules, samples and verdicts.

use std::fmt::Display;
use std::sync::Arc;

use allotment_resources::limits::{
    MAX_BYTES, MAX_CPU_MILLIS, MAX_EVALUATOR_IMAGE, MAX_GPUS, MAX_LOCAL_PATH, MAX_RULE_NAME,
    MAX_RULE_PARAMETER, MAX_RULE_PARAMETERS, MAX_RULES, MAX_RULES_BYTES, MAX_S3_PATH, MAX_SAMPLES,
    MAX_VERDICT_PARTS,
};
use allotment_resources::{
    Bytes, GpuMillis, GpuSample, Millicores, Name, NameMap, ProfilerRuleConfiguration, RuleStatus, Sample,
    Verdict,
};
use prost::Message;

use super::{
    Checked, Invalid, Within, at_most, each, in_range, known, name, name_of_at_most, no_longer, optional,
    optional_name, required, text,
};
use crate::pb;

const GIB: u64 = 1 << 30;
/// In the year 6429: every calendar can show it, and a time in microseconds is refused.
const MAX_UNIX_MS: u64 = 1 << 47;
/// All of a period, in thousandths.
const WHOLE_PERIOD: u64 = 1000;

/// The rules of one request, or an operator's default ones.
pub fn rules(
    field: &str,
    rules: &[pb::ProfilerRuleConfiguration],
) -> Checked<Box<[Arc<ProfilerRuleConfiguration>]>> {
    if rules.is_empty() {
        return Ok(Box::default());
    }
    at_most(field, rules.len(), MAX_RULES)?;
    let checked = rules.iter().enumerate().map(|(at, one)| {
        let checked = rule(one).within(format_args!("{field}[{at}]"))?;
        let name = &one.rule_configuration_name;
        match rules[..at].iter().position(|other| other.rule_configuration_name == *name) {
            Some(first) => Err(Invalid::new(
                format_args!("{field}[{at}].rule_configuration_name"),
                format_args!("is {name:?}, as is that of {field}[{first}]; give each rule a name of its own"),
            )),
            None => Ok(Arc::new(checked)),
        }
    });
    let checked = checked.collect::<Checked<_>>()?;
    match rules.iter().map(Message::encoded_len).sum() {
        0..=MAX_RULES_BYTES => Ok(checked),
        bytes => Err(Invalid::new(
            field,
            format_args!(
                "take {bytes} bytes together, and may take {MAX_RULES_BYTES}; shorten their parameters"
            ),
        )),
    }
}

/// What can be said of a rule without knowing the nodes, or where the operator lets reports go.
pub fn rule(rule: &pb::ProfilerRuleConfiguration) -> Checked<ProfilerRuleConfiguration> {
    let rule_configuration_name =
        required("rule_configuration_name", &rule.rule_configuration_name, MAX_RULE_NAME)?;
    if rule.rule_evaluator_image.is_empty() {
        let problem = "must not be empty; give `builtin`, or an image that an agent maps to a command";
        return Err(Invalid::new("rule_evaluator_image", problem));
    }
    let checked = ProfilerRuleConfiguration {
        rule_configuration_name,
        rule_evaluator_image: required(
            "rule_evaluator_image",
            &rule.rule_evaluator_image,
            MAX_EVALUATOR_IMAGE,
        )?,
        rule_parameters: parameters(rule)?,
        instance_type: optional_name("instance_type", &rule.instance_type)?,
        volume_size_in_gb: in_range("volume_size_in_gb", rule.volume_size_in_gb, 0..=MAX_BYTES / GIB)? as u32,
        local_path: path("local_path", &rule.local_path, MAX_LOCAL_PATH)?,
        s3_output_path: s3_path(&rule.s3_output_path)?,
    };
    if checked.is_builtin() {
        allotment_profiler::check_builtin(&checked)
            .map_err(|error| Invalid::new(error.field, error.problem))?;
    }
    Ok(checked)
}

fn parameters(rule: &pb::ProfilerRuleConfiguration) -> Checked<NameMap<Name>> {
    at_most("rule_parameters", rule.rule_parameters.len(), MAX_RULE_PARAMETERS)?;
    let entry = |(key, value): (&String, &String)| {
        Ok((
            required("rule_parameters.key", key, MAX_RULE_PARAMETER)?,
            no_longer(&format_args!("rule_parameters[{key:?}]"), value, MAX_RULE_PARAMETER)?,
        ))
    };
    rule.rule_parameters.iter().map(entry).collect()
}

/// A refusal does not repeat the path, which may be longer than a gRPC trailer.
fn path(field: &str, path: &str, most: usize) -> Checked<Name> {
    let checked = no_longer(&field, path, most)?;
    if path.contains(char::is_control) {
        return Err(Invalid::new(field, "holds a control character; remove it"));
    }
    if path.split('/').any(|step| step == "..") {
        return Err(Invalid::new(
            field,
            "holds `..`, by which it could leave its root; name the place directly",
        ));
    }
    Ok(checked)
}

fn s3_path(text: &str) -> Checked<Name> {
    let checked = path("s3_output_path", text, MAX_S3_PATH)?;
    let bucket = text.strip_prefix("s3://").and_then(|rest| rest.split('/').next()).unwrap_or_default();
    let is_bucket = !bucket.is_empty()
        && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    if is_bucket || text.is_empty() {
        return Ok(checked);
    }
    let problem = "must be s3://BUCKET/PREFIX, with a bucket of letters, digits, `.`, `-` and `_`";
    Err(Invalid::new("s3_output_path", problem))
}

/// Those of one allocation. There may be none.
pub fn samples(field: impl Display, samples: &[pb::Sample]) -> Checked<Vec<Sample>> {
    at_most(&field, samples.len(), MAX_SAMPLES)?;
    each(field, samples, |one, _| sample(one))
}

fn sample(sample: &pb::Sample) -> Checked<Sample> {
    let bytes = |field, value: Option<i64>| optional(field, value, 0..=MAX_BYTES).map(|it| it.map(Bytes));
    at_most("gpus", sample.gpus.len(), MAX_GPUS)?;
    Ok(Sample {
        unix_ms: in_range("unix_ms", sample.unix_ms, 0..=MAX_UNIX_MS)? as i64,
        cpu: optional("cpu_millis", sample.cpu_millis, 0..=MAX_CPU_MILLIS)?.map(Millicores),
        memory: bytes("memory_bytes", sample.memory_bytes)?,
        read: bytes("read_bytes_per_second", sample.read_bytes_per_second)?,
        written: bytes("write_bytes_per_second", sample.write_bytes_per_second)?,
        io_wait: optional("io_wait_permille", sample.io_wait_permille, 0..=WHOLE_PERIOD)?.map(|it| it as u16),
        processes: optional("processes", sample.processes, 0..=i32::MAX as u64)?.map(|it| it as u32),
        gpus: each("gpus", &sample.gpus, gpu_sample)?,
        scratch: bytes("scratch_bytes", sample.scratch_bytes)?,
    })
}

fn gpu_sample(gpu: &pb::GpuSample, earlier: &[pb::GpuSample]) -> Checked<GpuSample> {
    let id = name("id", &gpu.id)?;
    if earlier.iter().any(|other| other.id == id) {
        return Err(Invalid::new("id", format_args!("repeats {id:?}; list a card once, with its sums")));
    }
    Ok(GpuSample {
        id,
        busy: optional("millis", gpu.millis, 0..=GpuMillis::CARD.0)?.map(GpuMillis),
        memory: optional("memory_bytes", gpu.memory_bytes, 0..=MAX_BYTES)?.map(Bytes),
    })
}

pub fn verdict(verdict: &pb::Verdict) -> Checked<Verdict> {
    at_most("parts", verdict.parts.len(), MAX_VERDICT_PARTS)?;
    let part =
        |part: &pb::Verdict, _: &_| at_most("parts", part.parts.len(), 0).and_then(|()| self::verdict(part));
    Ok(Verdict {
        name: name_of_at_most("name", &verdict.name, MAX_RULE_NAME)?,
        status: match known("status", verdict.status)? {
            pb::RuleStatus::Unspecified => return Err(Invalid::new("status", "must be set")),
            pb::RuleStatus::InProgress => RuleStatus::InProgress,
            pb::RuleStatus::NoIssuesFound => RuleStatus::NoIssuesFound,
            pb::RuleStatus::IssuesFound => RuleStatus::IssuesFound,
            pb::RuleStatus::Error => RuleStatus::Error,
            pb::RuleStatus::Stopping => RuleStatus::Stopping,
            pb::RuleStatus::Stopped => RuleStatus::Stopped,
        },
        message: text("message", &verdict.message)?,
        advice: text("advice", &verdict.advice)?,
        parts: each("parts", &verdict.parts, part)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FromInternal;
    use crate::check;

    fn custom(name: &str) -> pb::ProfilerRuleConfiguration {
        pb::ProfilerRuleConfiguration {
            rule_configuration_name: name.into(),
            rule_evaluator_image: "judge".into(),
            ..Default::default()
        }
    }

    /// Each field at its limit.
    fn largest(name: char) -> pb::ProfilerRuleConfiguration {
        pb::ProfilerRuleConfiguration {
            rule_configuration_name: name.to_string().repeat(256),
            rule_evaluator_image: "i".repeat(255),
            rule_parameters: (0..100).map(|at| (format!("{at:0256}"), "v".repeat(256))).collect(),
            instance_type: "ml.m5.large".into(),
            volume_size_in_gb: 1 << 22,
            local_path: "/a..".repeat(1024),
            s3_output_path: format!("s3://b/{}", "p".repeat(1017)),
        }
    }

    fn asking(profiler_rules: Vec<pb::ProfilerRuleConfiguration>) -> pb::ResourceRequest {
        pb::ResourceRequest { profiler_rules, ..Default::default() }
    }

    #[test]
    fn a_rule_at_every_limit_passes_unchanged_and_one_step_past_any_is_refused() {
        assert_eq!(pb::ProfilerRuleConfiguration::from_internal(&rule(&largest('a')).unwrap()), largest('a'));
        type Spoil = fn(&mut pb::ProfilerRuleConfiguration);
        let cases: [(&str, Spoil); 17] = [
            ("rule_configuration_name", |rule| rule.rule_configuration_name.push('x')),
            ("rule_configuration_name", |rule| rule.rule_configuration_name.clear()),
            ("rule_configuration_name", |rule| rule.rule_configuration_name = "a\nb".into()),
            ("rule_evaluator_image", |rule| rule.rule_evaluator_image.push('x')),
            ("rule_evaluator_image", |rule| rule.rule_evaluator_image.clear()),
            ("rule_parameters", |rule| rule.rule_parameters.extend([("k".into(), "v".into())])),
            ("rule_parameters.key", |rule| rule.rule_parameters = [("k".repeat(257), "".into())].into()),
            ("rule_parameters.key", |rule| rule.rule_parameters = [("".into(), "".into())].into()),
            ("rule_parameters[\"k\"]", |rule| rule.rule_parameters = [("k".into(), "v".repeat(257))].into()),
            ("volume_size_in_gb", |rule| rule.volume_size_in_gb = -1),
            ("local_path", |rule| rule.local_path.push('x')),
            ("local_path", |rule| rule.local_path = "a/../../b".into()),
            ("local_path", |rule| rule.local_path = "a\0".into()),
            ("s3_output_path", |rule| rule.s3_output_path.push('x')),
            ("s3_output_path", |rule| rule.s3_output_path = "s3://b/p/..".into()),
            ("s3_output_path", |rule| rule.s3_output_path = "s3:///p".into()),
            ("s3_output_path", |rule| rule.s3_output_path = "b/p".into()),
        ];
        for (field, spoil) in cases {
            let mut spoilt = largest('a');
            spoil(&mut spoilt);
            assert_eq!(rule(&spoilt).unwrap_err().field, field);
        }
    }

    #[test]
    fn an_unknown_built_in_rule_is_refused_with_the_known_ones() {
        let unknown =
            pb::ProfilerRuleConfiguration { rule_evaluator_image: "builtin".into(), ..custom("Lazy") };
        let problem = rule(&unknown).unwrap_err().problem;
        assert!(problem.contains("IdleAllocation"), "{problem}");
    }

    #[test]
    fn the_rules_of_a_request_are_few_distinct_small_and_its_own() {
        let numbered = |count| (0..count).map(|at| custom(&format!("r{at}"))).collect();
        assert_eq!(check::request(&asking(numbered(20))).unwrap().rules.len(), 20);
        let part = pb::ResourceRequest { parts: vec![asking(numbered(1))], ..Default::default() };
        for (request, field) in [
            (asking(numbered(21)), "profiler_rules"),
            (asking(['a', 'b', 'c'].map(largest).into()), "profiler_rules"),
            (asking(["a", "b", "a"].map(custom).into()), "profiler_rules[2].rule_configuration_name"),
            (part, "parts[0].profiler_rules"),
        ] {
            assert_eq!(check::request(&request).unwrap_err().field, field);
        }
        let resize = pb::ResizeRequest { add: Some(asking(numbered(1))), ..Default::default() };
        assert_eq!(check::resize(&resize).unwrap_err().field, "add.profiler_rules");
    }

    #[test]
    fn a_sample_keeps_what_was_not_measured_apart_from_zero_and_holds_nothing_impossible() {
        let card = |millis| pb::GpuSample { id: "g".into(), millis: Some(millis), memory_bytes: None };
        let good = pb::Sample {
            unix_ms: 1 << 41,
            cpu_millis: Some(0),
            read_bytes_per_second: Some(1),
            write_bytes_per_second: Some(2),
            io_wait_permille: Some(1000),
            gpus: vec![card(1000)],
            ..Default::default()
        };
        assert_eq!(pb::Sample::from_internal(&sample(&good).unwrap()), good);
        for (bad, field) in [
            (pb::Sample { unix_ms: 1 << 51, ..good.clone() }, "s[0].unix_ms"),
            (pb::Sample { memory_bytes: Some(-1), ..good.clone() }, "s[0].memory_bytes"),
            (pb::Sample { io_wait_permille: Some(1001), ..good.clone() }, "s[0].io_wait_permille"),
            (pb::Sample { gpus: vec![card(1001)], ..good.clone() }, "s[0].gpus[0].millis"),
            (pb::Sample { gpus: vec![card(1), card(1)], ..good.clone() }, "s[0].gpus[1].id"),
        ] {
            assert_eq!(samples("s", &[bad]).unwrap_err().field, field);
        }
        assert_eq!(samples("s", &vec![good; 1001]).unwrap_err().field, "s");
    }

    #[test]
    fn a_verdict_is_short_and_its_parts_have_none() {
        let status = pb::RuleStatus::Stopped.into();
        let leaf = pb::Verdict { name: "n".into(), status, message: "m".repeat(1024), ..Default::default() };
        let over = |part: &pb::Verdict| pb::Verdict { parts: vec![part.clone()], ..leaf.clone() };
        assert_eq!(pb::Verdict::from_internal(&verdict(&over(&leaf)).unwrap()), over(&leaf));
        for (bad, field) in [
            (over(&over(&leaf)), "parts[0].parts"),
            (pb::Verdict { advice: "a".repeat(1025), ..leaf.clone() }, "advice"),
            (pb::Verdict { status: 0, ..leaf.clone() }, "status"),
        ] {
            assert_eq!(verdict(&bad).unwrap_err().field, field);
        }
    }
}
