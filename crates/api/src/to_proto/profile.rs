//! Profiler rules, verdicts and samples.

use allotment_resources::{GpuSample, ProfilerRuleConfiguration, Sample, Verdict};

use super::{int, string, texts};
use crate::{FromInternal, IntoProto, pb};

impl FromInternal<&ProfilerRuleConfiguration> for pb::ProfilerRuleConfiguration {
    fn from_internal(rule: &ProfilerRuleConfiguration) -> Self {
        Self {
            rule_configuration_name: string(&rule.rule_configuration_name),
            rule_evaluator_image: string(&rule.rule_evaluator_image),
            rule_parameters: texts(&rule.rule_parameters),
            instance_type: string(&rule.instance_type),
            volume_size_in_gb: rule.volume_size_in_gb as i32,
            local_path: string(&rule.local_path),
            s3_output_path: string(&rule.s3_output_path),
        }
    }
}

impl FromInternal<&Verdict> for pb::Verdict {
    fn from_internal(verdict: &Verdict) -> Self {
        Self {
            name: string(&verdict.name),
            status: pb::RuleStatus::from_internal(verdict.status).into(),
            message: string(&verdict.message),
            advice: string(&verdict.advice),
            parts: verdict.parts.iter().map(IntoProto::into_proto).collect(),
        }
    }
}

impl FromInternal<&Sample> for pb::Sample {
    fn from_internal(sample: &Sample) -> Self {
        Self {
            unix_ms: sample.unix_ms,
            cpu_millis: sample.cpu.map(|cpu| int(cpu.0)),
            memory_bytes: sample.memory.map(|bytes| int(bytes.0)),
            read_bytes_per_second: sample.read.map(|bytes| int(bytes.0)),
            write_bytes_per_second: sample.written.map(|bytes| int(bytes.0)),
            io_wait_permille: sample.io_wait.map(Into::into),
            processes: sample.processes.map(|count| count.try_into().unwrap_or(i32::MAX)),
            scratch_bytes: sample.scratch.map(|bytes| int(bytes.0)),
            gpus: sample.gpus.iter().map(IntoProto::into_proto).collect(),
        }
    }
}

impl FromInternal<&GpuSample> for pb::GpuSample {
    fn from_internal(gpu: &GpuSample) -> Self {
        Self {
            id: string(&gpu.id),
            millis: gpu.busy.map(|busy| busy.0 as i32),
            memory_bytes: gpu.memory.map(|bytes| int(bytes.0)),
        }
    }
}
