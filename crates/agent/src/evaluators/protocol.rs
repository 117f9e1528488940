//! The lines that an evaluator reads and writes, as docs/profiling/evaluators.md gives them. Keys may be added to them,
//! and never changed or taken away.

use allotment_api::json::Json;
use allotment_api::pb::{self, RuleStatus};
use allotment_resources::limits::MAX_TEXT;
use allotment_resources::text::{clip, printable};
use serde::Deserialize;
use serde_json::json;

/// Bytes of a bad line, enough to recognise it.
const QUOTED: usize = 100;

/// The first line of input.
pub fn opening(evaluation: &pb::Evaluation, rule: &pb::ProfilerRuleConfiguration) -> String {
    let line = json!({
        "allocation_id": evaluation.allocation_id,
        "rule_configuration_name": evaluation.name,
        "rule_parameters": rule.rule_parameters,
        "volume_size_in_gb": rule.volume_size_in_gb,
        "granted": Json(&evaluation.granted.clone().unwrap_or_default()),
    });
    format!("{line}\n")
}

pub fn sample(sample: &pb::Sample) -> String {
    // Through a `Value`, which sorts the keys.
    format!("{}\n", json!(Json(sample)))
}

#[derive(Deserialize)]
struct Said {
    status: String,
    message: Option<String>,
    advice: Option<String>,
}

/// One line of output, which may be blank. An error goes on from "the evaluator".
pub fn verdict(line: &[u8]) -> Result<Option<pb::Verdict>, String> {
    let line =
        std::io::read_to_string(allotment_input::text::decoded(line)).map_err(|error| error.to_string())?;
    let line = line.trim();
    if line.is_empty() {
        return Ok(None);
    }
    let said: Said = serde_json::from_str(line).map_err(|_| {
        let line = cut(line, QUOTED);
        format!("wrote `{line}`, which is not a line of JSON with a status; logs go to standard error")
    })?;
    let status = match said.status.replace(['_', '-', ' '], "").to_ascii_lowercase().as_str() {
        "noissuesfound" => RuleStatus::NoIssuesFound,
        "issuesfound" => RuleStatus::IssuesFound,
        "stopped" => RuleStatus::Stopped,
        "error" => RuleStatus::Error,
        _ => {
            let status = cut(&said.status, QUOTED);
            return Err(format!(
                "gave the status `{status}`, and not NoIssuesFound, IssuesFound, Stopped or Error"
            ));
        }
    };
    let [message, advice] = [said.message, said.advice].map(|it| text(&it.unwrap_or_default()));
    Ok(Some(pb::Verdict { status: status.into(), message, advice, ..Default::default() }))
}

pub fn error(message: &str) -> pb::Verdict {
    pb::Verdict { status: RuleStatus::Error.into(), message: text(message), ..Default::default() }
}

/// As the broker takes it: on one line, and within its limit.
pub fn text(text: &str) -> String {
    cut(text, MAX_TEXT)
}

pub fn cut(text: &str, most: usize) -> String {
    clip(&printable(text.trim()), most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_is_read_however_it_is_spelled() {
        for line in [
            r#"{"status":"NoIssuesFound"}"#,
            r#"{"status":"no_issues_found","message":null,"score":3}"#,
            "\u{feff} {\"status\": \"NO_ISSUES_FOUND\"}\r",
        ] {
            assert_eq!(
                verdict(line.as_bytes()).unwrap().unwrap().status(),
                RuleStatus::NoIssuesFound,
                "{line}"
            );
        }
        assert_eq!(verdict(b" \r"), Ok(None));
        assert!(verdict(br#"{"status":"fine"}"#).unwrap_err().contains("`fine`, and not NoIssuesFound"));
    }

    #[test]
    fn texts_are_made_printable_and_then_cut() {
        let line =
            json!({ "status": "Stopped", "message": "a\n\x1b[2J", "advice": "é\x07".repeat(MAX_TEXT) });
        let said = verdict(line.to_string().as_bytes()).unwrap().unwrap();
        assert_eq!(said.message, "a\\n\\u{1b}[2J");
        assert!(said.advice.len() <= MAX_TEXT && said.advice.ends_with('…'));
    }
}
