//! The builder for a profiler rule.

use allotment_resources::BUILTIN;

use crate::{
    message::{message, setters, small},
    pb,
};

/// A rule that judges an allocation's usage. [`Client::report`](crate::Client::report) gives its verdict.
///
/// ```
/// use allotment_client::{Request, Rule};
///
/// let request = Request::new()
///     .gpus(1)
///     .rule(Rule::builtin("LowGPUUtilization").parameter("threshold_p95", 50))
///     .rule(Rule::custom("leaks", "lab/leak-check").instance_type("small"));
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Rule(pb::ProfilerRuleConfiguration);

impl Rule {
    /// One that the broker runs itself, such as `IdleAllocation`. Its verdict has the same name.
    pub fn builtin(rule: impl Into<String>) -> Self {
        let rule = rule.into();
        Self::custom(rule.clone(), BUILTIN).parameter("rule_to_invoke", rule)
    }

    /// One whose evaluator is the command that an operator has mapped to `image`.
    pub fn custom(name: impl Into<String>, image: impl Into<String>) -> Self {
        Self(message!(ProfilerRuleConfiguration { rule_evaluator_image: image.into() })).name(name)
    }

    setters! {
        /// Names the verdict. It is unique in the request.
        pub fn name(name: impl Into<String>) => rule_configuration_name;
        /// Runs a custom evaluator on a node that has this `instance_type` label.
        pub fn instance_type(instance_type: impl Into<String>) => instance_type;
        /// The scratch for a custom evaluator, in GiB.
        pub fn volume_size_in_gb(size: u32) => volume_size_in_gb through small;
        /// The report's directory, inside the broker's report root.
        pub fn local_path(path: impl Into<String>) => local_path;
        /// Uploads the report to `s3://BUCKET/PREFIX`, which the operator must allow.
        pub fn s3_output_path(path: impl Into<String>) => s3_output_path;
    }

    /// Sets one of the rule's parameters.
    pub fn parameter(mut self, key: impl Into<String>, value: impl ToString) -> Self {
        self.0.rule_parameters.insert(key.into(), value.to_string());
        self
    }
}

impl From<pb::ProfilerRuleConfiguration> for Rule {
    fn from(message: pb::ProfilerRuleConfiguration) -> Self {
        Self(message)
    }
}

impl From<Rule> for pb::ProfilerRuleConfiguration {
    fn from(rule: Rule) -> Self {
        rule.0
    }
}
