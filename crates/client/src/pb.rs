//! The API's own messages and enums, as far as the calls give or take them. They [can grow](crate#compatibility).
//!
//! A field that holds an enum is a number, since a later broker may send one that this release does not know.
//! Read it with the method of the same name, such as [`Node::state`], which then gives `Unspecified`.

// The generated services are left out, since they would tie callers to one release of tonic.
#[doc(inline)]
pub use allotment_proto::pb::{
    Alert, AlertKind, Allocation, Amounts, Attempt, Booking, BookingEnd, BrokerRole, CallerRole,
    CancelResponse, ChangeJobResponse, Companion, Constraint, ContainerRuntime, Cost, CreateTokenResponse,
    Delivery, DeliveryState, Demand, Dependency, DependencyKind, DequeueReason, EndReason, Ending,
    ErrorReason, Event, EventType, Failure, GetAllocationResponse, GetCallerResponse, GetDemandResponse,
    GetJobResponse, GetReportResponse, GetStatusResponse, GpuAllocated, GpuAvailable, GpuDevice, GpuSample,
    GpuSharingConfig, GpuSharingStrategy, Holder, Holdings, IndexRange, Intruder, Intrusion,
    IssueCertificateResponse, Job, JobEvent, JobState, JobWait, Judgement, Layout, Limits, LogPiece, Machine,
    MachineGroup, NearMiss, Node, NodeCapacity, NodeState, Outcome, Period, PlanMachinesRequest,
    PlanMachinesResponse, PlannedDemand, Pool, ProfilerRuleConfiguration, Quota, Rejection, RejectionKind,
    ReleaseResponse, RemoveNodeResponse, RenewResponse, Renewal, RenewalStatus, RequestResourcesResponse,
    ResourceAllocated, ResourceAvailable, RevokeResponse, Rights, RuleStatus, Sample, Shape, Shortfall,
    SignalTarget, Task, TaskCounts, TaskRequest, Tenant, Token, UsageRecord, UsageSummary, Used, Verdict,
    Wait, WaitReason, WaitingRequest, Work, event, outcome, request_resources_response,
};
