//! Line plots as SVG. Every one says that it is simulated.

use std::ops::Range;

use plotters::prelude::*;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";

/// Lines on common axes.
#[derive(Clone, Debug, Default)]
pub struct Plot {
    /// Shown above the lines.
    pub title: String,
    /// What runs to the right, with its unit.
    pub x_label: String,
    /// What runs upward, with its unit.
    pub y_label: String,
    /// Whether equal steps to the right are equal factors.
    pub log_x: bool,
    /// Whether equal steps upward are equal factors. If not, the axis starts at zero.
    pub log_y: bool,
    /// The lines.
    pub series: Vec<Series>,
}

/// One line.
#[derive(Clone, Debug)]
pub struct Series {
    /// Its entry in the legend.
    pub name: String,
    /// The points, in any order. Those that the axes cannot show are left out.
    pub points: Vec<(f64, f64)>,
}

/// The plot could not be drawn.
#[derive(Debug, thiserror::Error)]
#[error("cannot draw the plot")]
pub struct PlotError(#[from] DrawingAreaErrorKind<std::io::Error>);

impl Plot {
    /// A whole SVG file.
    pub fn svg(&self) -> Result<String, PlotError> {
        let mut svg = String::new();
        self.draw(SVGBackend::with_string(&mut svg, (800, 500)).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, area: DrawingArea<SVGBackend, plotters::coord::Shift>) -> Result<(), PlotError> {
        let lines: Vec<_> = self.series.iter().map(|series| self.positions(series)).collect();
        let points = || lines.iter().flatten();
        let x_range = padded(points().map(|point| point.0));
        let mut y_range = padded(points().map(|point| point.1).chain((!self.log_y).then_some(0.0)));
        if !self.log_y {
            y_range.start = 0.0;
        }

        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("{} (simulated)", self.title), (FONT, 22))
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(72)
            .build_cartesian_2d(x_range, y_range)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 16))
            .x_desc(&self.x_label)
            .y_desc(&self.y_label)
            .x_label_formatter(&|&x| label(if self.log_x { x.exp2() * self.x_unit() } else { x }))
            .y_label_formatter(&|&y| label(if self.log_y { y.exp2() } else { y }))
            .draw()?;
        for ((series, line), &colour) in self.series.iter().zip(&lines).zip(COLOURS.iter().cycle())
        {
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(line.iter().copied(), style).point_size(3))?
                .label(&series.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let ends_high = lines.iter().any(|line| matches!(line[..], [a, .., z] if z.1 > a.1));
        chart
            .configure_series_labels()
            .position(if ends_high {
                SeriesLabelPosition::UpperLeft
            } else {
                SeriesLabelPosition::UpperRight
            })
            .label_font((FONT, 16))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(area.present()?)
    }

    /// A logarithmic axis doubles from the least value, so that a sweep's values get the ticks.
    fn x_unit(&self) -> f64 {
        let values = self.series.iter().flat_map(|series| &series.points).map(|point| point.0);
        values.filter(|&x| x > 0.0).fold(f64::INFINITY, f64::min)
    }

    /// Where a line's points lie on the axes, from left to right.
    fn positions(&self, series: &Series) -> Vec<(f64, f64)> {
        let x_unit = self.x_unit();
        let position = |&(x, y): &(f64, f64)| {
            (
                if self.log_x { (x / x_unit).log2() } else { x },
                if self.log_y { y.log2() } else { y },
            )
        };
        let mut line: Vec<_> = series.points.iter().map(position).collect();
        line.retain(|(x, y)| x.is_finite() && y.is_finite());
        line.sort_by(|left, right| left.0.total_cmp(&right.0));
        line
    }
}

/// A range that holds every value, with some room on both sides.
fn padded(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let low = values.clone().reduce(f64::min).unwrap_or(0.0);
    let high = values.reduce(f64::max).unwrap_or(0.0);
    let room = if high > low { (high - low) * 0.04 } else { low.abs().max(1.0) };
    low - room..high + room
}

/// Three significant digits, with a suffix for large numbers.
fn label(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (unit, suffix) = units.into_iter().find(|(unit, _)| value >= *unit).unwrap_or((1.0, ""));
    let rounded: f64 = format!("{:.2e}", value / unit).parse().unwrap_or(value);
    format!("{rounded}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_odd_points_are_left_out() {
        for points in [vec![], vec![(4e6, 1.0)], vec![(0.0, 1.0), (2.0, f64::NAN), (8.0, 3.0)]] {
            let series = vec![Series { name: "<b>".into(), points }];
            let plot = Plot { title: "a & b".into(), log_x: true, series, ..Plot::default() };
            let svg = plot.svg().unwrap();
            assert!(svg.contains("a &amp; b (simulated)") && svg.contains("&lt;b&gt;"));
            assert!(!svg.contains("NaN"));
        }
    }

    #[test]
    fn labels_are_short() {
        let labels = [0.0, 0.1 + 0.2, 1234.0, 2_828_427.0].map(label);
        assert_eq!(labels, ["0", "0.3", "1.23k", "2.83M"]);
    }
}
