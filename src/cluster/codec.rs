//! Encodes our nodes and functions in a plan, and leaves its own to Ballista.

use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::{
    common::Result,
    execution::TaskContext,
    logical_expr::{AggregateUDF, ScalarUDF, WindowUDF},
    physical_plan::{ExecutionPlan, empty::EmptyExec, replace_children_if_necessary},
};
use datafusion_proto::{
    bytes::{physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec},
    physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension},
};
use freshet_api::Error;

use super::{
    chore::ChoreExec,
    failure::external,
    functions,
    joins::SettledJoin,
    wire::{from_json, to_json},
};

/// Starts each of our nodes. No message of Ballista's starts with a zero.
const OURS: &[u8] = b"\0freshet ";
/// Functions and files must mean the same to all who share a plan.
const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), " ");
const CHORE: u8 = b'c';
const JOIN: u8 = b'j';

#[derive(Debug, Default)]
pub struct Codec {
    /// The session's, for the one who has planned the query.
    zone: String,
    ballista: BallistaPhysicalExtensionCodec,
}

impl Codec {
    pub fn in_zone(zone: String) -> Self {
        Self { zone, ..Self::default() }
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let (kind, body) = if let Some(own) = node.downcast_ref::<ChoreExec>() {
            (CHORE, to_json(&own.chore).map_err(external)?)
        } else if let Some(SettledJoin(join)) = node.downcast_ref() {
            let sides = join.children().into_iter().map(|side| Arc::new(EmptyExec::new(side.schema())) as _).collect();
            let alone = replace_children_if_necessary(Arc::clone(join), sides)?;
            (JOIN, physical_plan_to_bytes_with_extension_codec(alone, self)?.into())
        } else {
            return self.ballista.try_encode(node, out, converter);
        };
        out.extend([OURS, RELEASE.as_bytes(), &[kind], &body].concat());
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(own) = bytes.strip_prefix(OURS) else {
            return self.ballista.try_decode(bytes, inputs, context, converter);
        };
        match (own.strip_prefix(RELEASE.as_bytes()), inputs) {
            (Some([CHORE, body @ ..]), [input]) => {
                Ok(Arc::new(ChoreExec::new(from_json(body).map_err(external)?, Arc::clone(input))))
            }
            (Some([JOIN, body @ ..]), _) => {
                let alone = physical_plan_from_bytes_with_extension_codec(body, context, self)?;
                Ok(Arc::new(SettledJoin(replace_children_if_necessary(alone, inputs.to_vec())?)))
            }
            _ => Err(external(Error::new(format!("it runs Freshet {RELEASE}and the plan is from another release")))),
        }
    }

    fn try_encode_udf(&self, function: &ScalarUDF, out: &mut Vec<u8>) -> Result<()> {
        out.extend(functions::describe_scalar(function, &self.zone));
        Ok(())
    }

    fn try_decode_udf(&self, name: &str, description: &[u8]) -> Result<Arc<ScalarUDF>> {
        functions::scalar(name, description)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, out: &mut Vec<u8>) -> Result<()> {
        out.extend(functions::describe_aggregate(function));
        Ok(())
    }

    fn try_decode_udaf(&self, name: &str, _: &[u8]) -> Result<Arc<AggregateUDF>> {
        functions::aggregate(name)
    }

    fn try_encode_udwf(&self, function: &WindowUDF, out: &mut Vec<u8>) -> Result<()> {
        out.extend(functions::describe_window(function));
        Ok(())
    }

    fn try_decode_udwf(&self, name: &str, description: &[u8]) -> Result<Arc<WindowUDF>> {
        functions::window(name, description)
    }
}
