//! Tables, timelines and charts that a command attaches to its report.
//!
//! A [`Figure`] holds only data. It is stored with the run's events, and the HTML report draws it.

use crate::Status;

/// A titled table, timeline, chart or sector map in the HTML report.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Figure {
    /// The heading shown above the figure.
    pub title: String,
    /// Text below the figure that says how to read it and what it omits.
    pub caption: String,
    /// The data to draw.
    pub drawing: FigureData,
}

/// The kind of a figure, with the data to draw.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum FigureData {
    /// Rows of cells. The first row is the header.
    Table(Vec<Vec<TableCell>>),
    /// Operations from a trace, drawn in order with one row for each path.
    Timeline {
        /// The operations.
        steps: Vec<TimelineStep>,
        /// The number of the last operation before the power failed, if there was a crash.
        crash: Option<u32>,
    },
    /// A line chart or scatter plot.
    Chart(Chart),
    /// A map of a sector range that marks where the findings are.
    Map {
        /// The sectors covered, as `[start, end)`.
        range: [u64; 2],
        /// Each affected `[start, end)` sector range, with the id of its finding.
        marks: Vec<([u64; 2], String)>,
    },
}

/// One cell of a table.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TableCell {
    /// The cell's text.
    pub text: String,
    /// The status whose colour the text is shown in.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub tone: Option<Status>,
}

/// One traced operation in a timeline figure.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TimelineStep {
    /// The operation's position in the trace, counting from 1.
    pub number: u32,
    /// The category of the operation, which selects its symbol.
    pub kind: TimelineStepKind,
    /// The path that labels the row in which the operation is drawn.
    pub lane: String,
    /// The system call.
    pub call: String,
    /// The call's target, such as a path and a byte range.
    pub object: String,
    /// The process and the source location that made the call.
    pub who: String,
    /// How the crash affected the operation. Absent if the operation was unaffected.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub fate: Option<String>,
    /// Whether the finding names this operation, so that its path must have a row of its own.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "std::ops::Not::not"))]
    pub is_key: bool,
}

/// The categories of operation that a timeline draws with different symbols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum TimelineStepKind {
    /// A change to a file's contents, size or attributes.
    Data,
    /// A change to a directory entry.
    Name,
    /// A call that makes earlier changes durable.
    Sync,
    /// Output that the workload printed to stdout.
    Acknowledgement,
    /// An injected fault.
    Fault,
}

/// A line chart or scatter plot of one or more named series.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Chart {
    /// The x axis and the y axis.
    pub axes: [Axis; 2],
    /// Each series' name and `[x, y]` points. All values are finite.
    pub series: Vec<(String, Vec<[f64; 2]>)>,
    /// Whether lines join the points.
    pub is_joined: bool,
}

/// One axis of a chart.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Axis {
    /// The name of the quantity on this axis.
    pub label: String,
    /// The unit of the values on this axis.
    pub unit: MetricUnit,
    /// Whether the scale is logarithmic rather than linear.
    pub is_logarithmic: bool,
}

/// The unit in which a metric is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[allow(missing_docs, reason = "the variants are self-explanatory")]
pub enum MetricUnit {
    Nanoseconds,
    Bytes,
    Count,
    BytesPerSecond,
    PerSecond,
}

impl Figure {
    /// Creates a figure with no caption.
    pub fn new(title: impl Into<String>, drawing: FigureData) -> Self {
        Self { title: title.into(), caption: String::new(), drawing }
    }

    /// Sets the figure's caption.
    #[must_use]
    pub fn with_caption(self, caption: impl Into<String>) -> Self {
        Self { caption: caption.into(), ..self }
    }
}

impl TableCell {
    /// Creates a cell whose text is shown in the colour of `status`.
    pub fn colored(text: impl Into<String>, status: Status) -> Self {
        Self { text: text.into(), tone: Some(status) }
    }
}

impl<T: Into<String>> From<T> for TableCell {
    fn from(text: T) -> Self {
        Self { text: text.into(), tone: None }
    }
}

impl Axis {
    /// Creates an axis with a linear scale.
    pub fn linear(label: impl Into<String>, unit: MetricUnit) -> Self {
        Self { label: label.into(), unit, is_logarithmic: false }
    }

    /// Creates an axis with a logarithmic scale.
    pub fn logarithmic(label: impl Into<String>, unit: MetricUnit) -> Self {
        Self { is_logarithmic: true, ..Self::linear(label, unit) }
    }
}
