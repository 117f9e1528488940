//! Every path that the broker serves, and who may call it. A path that is not here is not served.

use allotment_access::Rights;

use super::Lane;

/// An operator meets every need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    AnyRole,
    /// A viewer, or a launcher, who sees no other tenant's allocations.
    Reader,
    /// A caller who sees every tenant.
    Viewer,
    Launcher,
    Agent,
    Join,
    Operator,
}

impl Need {
    pub fn is_met_by(self, rights: &Rights) -> bool {
        matches!(
            (self, rights),
            (_, Rights::Operator)
                | (Self::Nothing | Self::AnyRole, _)
                | (Self::Reader | Self::Viewer, Rights::Viewer)
                | (Self::Reader | Self::Launcher, Rights::Launcher { .. })
                | (Self::Reader | Self::Viewer | Self::Launcher, Rights::LocalUser { .. })
                | (Self::Agent, Rights::Agent { .. })
                | (Self::Join, Rights::Join { .. })
        )
    }

    pub fn who(self) -> &'static str {
        match self {
            Self::Nothing | Self::AnyRole => "everyone",
            Self::Reader => "viewers, launchers and operators",
            Self::Viewer => "viewers and operators",
            Self::Launcher => "launchers and operators",
            Self::Agent => "agents and operators",
            Self::Join => "join tokens and operators",
            Self::Operator => "operators",
        }
    }
}

const RENEW: &str = "/allot.v1.LauncherService/Renew";

/// The busiest come first.
pub(crate) const PATHS: &[(&str, Need)] = &[
    // A viewer may make a dry run.
    ("/allot.v1.LauncherService/RequestResources", Need::Reader),
    ("/allot.v1.LauncherService/Release", Need::Launcher),
    (RENEW, Need::Launcher),
    ("/allot.v1.LauncherService/Batch", Need::Launcher),
    ("/allot.v1.LauncherService/Attend", Need::Launcher),
    ("/allot.v1.LauncherService/Collect", Need::Launcher),
    ("/allot.v1.LauncherService/Cancel", Need::Launcher),
    ("/allot.v1.LauncherService/Resize", Need::Launcher),
    // A viewer may make a dry run of this too.
    ("/allot.v1.LauncherService/Book", Need::Reader),
    ("/allot.v1.LauncherService/Unbook", Need::Launcher),
    ("/allot.v1.LauncherService/ParseRequest", Need::Reader),
    ("/allot.v1.LauncherService/FindNodes", Need::Reader),
    ("/allot.v1.LauncherService/GetAllocation", Need::Reader),
    ("/allot.v1.LauncherService/GetPass", Need::Launcher),
    ("/allot.v1.LauncherService/PushSamples", Need::Launcher),
    ("/allot.v1.LauncherService/GetReport", Need::Reader),
    ("/allot.v1.LauncherService/Pipeline", Need::Launcher),
    ("/allot.v1.AgentService/Heartbeat", Need::Agent),
    ("/allot.v1.AgentService/Profile", Need::Agent),
    ("/allot.v1.AgentService/Confine", Need::Agent),
    ("/allot.v1.JobService/Submit", Need::Launcher),
    ("/allot.v1.JobService/SubmitBatch", Need::Launcher),
    ("/allot.v1.JobService/WaitJob", Need::Reader),
    ("/allot.v1.JobService/GetJob", Need::Reader),
    ("/allot.v1.JobService/ListJobs", Need::Reader),
    ("/allot.v1.JobService/ChangeJob", Need::Launcher),
    ("/allot.v1.JobService/ReadLog", Need::Launcher),
    ("/allot.v1.JobService/KeepJob", Need::Launcher),
    ("/allot.v1.JobService/Attach", Need::Launcher),
    ("/allot.v1.RunnerService/RunJobs", Need::Agent),
    ("/allot.v1.RunnerService/Relay", Need::Agent),
    ("/allot.v1.RunnerService/AttachInside", Need::Agent),
    ("/allot.v1.OperatorService/GetStatus", Need::Reader),
    ("/allot.v1.OperatorService/GetHistory", Need::Reader),
    ("/allot.v1.OperatorService/GetNode", Need::Reader),
    ("/allot.v1.OperatorService/ListNodes", Need::Reader),
    ("/allot.v1.OperatorService/ListAllocations", Need::Reader),
    ("/allot.v1.OperatorService/ListPools", Need::Reader),
    ("/allot.v1.OperatorService/Watch", Need::Reader),
    ("/allot.v1.OperatorService/ListEvents", Need::Reader),
    ("/allot.v1.OperatorService/ListQueue", Need::Reader),
    ("/allot.v1.OperatorService/GetDemand", Need::Reader),
    ("/allot.v1.OperatorService/PlanMachines", Need::Operator),
    ("/allot.v1.OperatorService/ListBookings", Need::Reader),
    ("/allot.v1.OperatorService/ListTenants", Need::Reader),
    ("/allot.v1.OperatorService/GetUsage", Need::Reader),
    ("/allot.v1.OperatorService/SetQuota", Need::Operator),
    ("/allot.v1.OperatorService/Drain", Need::Operator),
    ("/allot.v1.OperatorService/ScheduleDrain", Need::Operator),
    ("/allot.v1.OperatorService/Undrain", Need::Operator),
    ("/allot.v1.OperatorService/RemoveNode", Need::Operator),
    ("/allot.v1.OperatorService/Revoke", Need::Operator),
    ("/allot.v1.OperatorService/SetPool", Need::Operator),
    ("/allot.v1.OperatorService/RemovePool", Need::Operator),
    ("/allot.v1.OperatorService/Backup", Need::Operator),
    ("/allot.v1.AccessService/GetAuthority", Need::Nothing),
    ("/allot.v1.AccessService/GetCaller", Need::AnyRole),
    ("/allot.v1.AccessService/Join", Need::Join),
    ("/allot.v1.AccessService/CreateToken", Need::Operator),
    ("/allot.v1.AccessService/ListTokens", Need::Operator),
    ("/allot.v1.AccessService/RevokeToken", Need::Operator),
    ("/allot.v1.AccessService/IssueCertificate", Need::Operator),
    ("/allot.v1.AccessService/RevokeCertificates", Need::Operator),
    ("/grpc.health.v1.Health/Check", Need::Nothing),
    ("/grpc.health.v1.Health/Watch", Need::Nothing),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Need::AnyRole),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Need::AnyRole),
    ("/healthz", Need::Nothing),
    ("/metrics", Need::Viewer),
];

pub(super) fn lane(path: &str) -> Lane {
    if path == RENEW { Lane::Upkeep } else { Lane::Calls }
}
