! The hot code is a contained procedure, which has only a local symbol.
module solver
  use iso_c_binding
  implicit none
contains
  subroutine never_called(x)
    real(8), intent(inout) :: x
    x = x + 1
  end subroutine

  subroutine solve(turns, x)
    integer(c_long), intent(in) :: turns
    real(8), intent(inout) :: x
    call sweep(turns / 4, x)
    call sweep(turns / 4 + 1, x)
  contains
    subroutine sweep(n, y)
      integer(c_long), intent(in) :: n
      real(8), intent(inout) :: y
      integer(c_long) :: i
      do i = 1, n
        y = y * 0.999d0 + 1
      end do
    end subroutine
  end subroutine

  function run(turns) bind(c)
    integer(c_long), value :: turns
    integer(c_int) :: run
    real(8) :: x
    x = 0
    call solve(turns, x)
    call finish(x)
    run = int(x)
  end function
end module

subroutine finish(x)
  real(8), intent(inout) :: x
  x = x / 2
end subroutine
